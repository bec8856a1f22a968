import re

import pytest
import tiny
import torch
from runs import BEFORE

from benchmarks import in_memory
from stages.core.data import batches
from stages.core.errors import UserError
from stages.core.model import forward, loading, streaming
from stages.core.quant import artifact, layouts
from stages.core.quant.settings import Compress
from stages.core.quant.tensor import Scheme
from stages.core.train.trainable import quantizers

DATA = tiny.random_examples([32] * 4)
TOKENS = batches.collate(DATA, range(4), torch.device("cpu")).tokens


def compress(model, **settings):
    return in_memory.compress(model, DATA, Compress(**{"init": "rtn"} | settings))


def dequantized(model, result):
    return streaming.stream(model, result.replacements(), resident_bytes=streaming.ALL)


def with_outliers(architecture, **overrides):
    """A model with a few loud channels before each MLP's output, which AWQ then rescales."""
    if architecture == "gpt2":
        overrides["activation_function"] = "gelu"  # AWQ does not recognise its default.
    model = loading.with_linear_layers(tiny.model(architecture, **overrides))
    for name, weight in model.named_parameters():
        if name.endswith(("up_proj.weight", "c_fc.weight")):
            weight[::16] *= 8
        elif name.endswith("up_proj.bias"):
            weight.normal_()
    return model


@pytest.mark.parametrize("mode", ["int4_asym", "int4_sym"])
def test_plain_rounding_gives_16_levels_within_half_a_step(mode):
    result = compress(tiny.model(), mode=mode, group_size=32)
    name = "model.layers.0.mlp.down_proj.weight"
    original = tiny.model().get_parameter(name).view(-1, 32)
    rounded = dequantized(tiny.model(), result).get_parameter(name).view(-1, 32)
    assert max(len(group.unique()) for group in rounded) <= 16
    step = original.abs().amax(1, keepdim=True) / 7.5
    assert ((rounded - original).abs() / step).mean() < 0.3


@pytest.mark.parametrize(
    ("architecture", "scales_inputs"), [("llama", False), ("phi3", True), ("gpt2", True)]
)
def test_awq_survives_saving_with_its_input_scales(tmp_path, architecture, scales_inputs):
    def error(result):
        logits = dequantized(with_outliers(architecture), result)(TOKENS).logits
        return forward.relative_error(logits.detach(), with_outliers(architecture)(TOKENS).logits)

    result = compress(with_outliers(architecture), init="awq", group_size=32)
    assert bool(result.input_scales) == scales_inputs
    artifact.write(tmp_path, result)
    loaded = artifact.read(tmp_path)
    assert error(loaded) == pytest.approx(error(result), rel=1e-3)
    assert error(result) < 1.02 * error(compress(with_outliers(architecture)))


def test_awq_finds_layers_that_are_large_enough_for_onednn(monkeypatch):
    expected = compress(with_outliers("llama"), init="awq", group_size=32).parts()
    monkeypatch.setattr("stages.core.model.onednn._LEAST_PRODUCTS", 0)
    found = compress(with_outliers("llama"), init="awq", group_size=32).parts()
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("architecture", ["llama", "phi3"])
def test_tuning_after_awq_starts_between_the_levels(architecture):
    result = compress(with_outliers(architecture), init="awq", group_size=32)
    name = "model.layers.0.mlp.down_proj.weight"
    model = result.applied_to(with_outliers(architecture))
    start, rounded = quantizers.sources(model, result, "awq", {}, False)[name], result.tensors[name]
    step = rounded.grid().step
    offsets = ((start - rounded.dequantize()).view(*step.shape[:2], -1) / step).abs()
    assert 0.2 < offsets.median() < 0.3  # They are spread evenly over half a step.


def test_gpt2_computes_the_same_with_linear_layers(tmp_path):
    loaded = loading.load(tiny.save(tmp_path, "gpt2"))
    assert type(loaded.transformer.h[0].mlp.c_fc) is torch.nn.Linear
    torch.testing.assert_close(loaded(TOKENS).logits, tiny.model("gpt2")(TOKENS).logits)


def test_awq_is_refused_where_it_would_change_the_float_model():
    with pytest.raises(UserError, match=r"compress\.init to gptq or rtn"):
        compress(with_outliers("llama", mlp_bias=True), init="awq", group_size=32)


@pytest.mark.parametrize(
    ("width", "outcome"),
    [
        (96, "4 bits, groups of 32"),
        (100, "8 bits, whole rows"),
    ],
)
def test_awkward_layers_are_quantized_and_reported(project, tmp_path, capsys, width, outcome):
    project.set({"compress.init": "gptq", "finetune.epochs": 0, "wwb.samples": 0})
    model = tiny.save(tmp_path / "awkward", intermediate_size=width)
    project.set({"model": str(model), "compress.group_size": 64})
    project.run(*BEFORE)

    codes = artifact.read(project.folder / "out/compressed/openvino").tensors
    labels = {(n.split(".")[-2], w.scheme.label(w.shape[1])) for n, w in codes.items()}
    narrow = {(f"{kind}_proj", "4 bits, whole rows") for kind in ("q", "k", "v", "o", "gate", "up")}
    assert labels == narrow | {("embed_tokens", "8 bits, whole rows"), ("down_proj", outcome)}
    said = f"64 does not divide the width of 2 matrices, so .*down_proj.weight gets {outcome}"
    assert re.search(said, capsys.readouterr().out)
    project.run("finetune", "export")  # which fails unless the export equals the student


def test_a_layer_that_is_narrower_than_the_rank_gets_its_own_width():
    shapes = {"wide": (64, 64), "narrow": (32, 64), "fine": (64, 64)}
    grids = dict.fromkeys(shapes, Scheme(4, 64, False)) | {"fine": Scheme(8, 64, True)}
    assert [layout.rank for layout in layouts.of_all(grids, shapes, 48).values()] == [48, 32, 1]


def test_a_group_size_that_fits_no_layer_is_refused():
    model = tiny.model(hidden_size=40, intermediate_size=72)
    with pytest.raises(UserError, match="fits none"):
        compress(model, group_size=64)


def test_a_dead_layer_stays_zero():
    def dead():
        model = tiny.model()
        model.model.layers[0].mlp.down_proj.weight.zero_()
        return model

    model = dequantized(dead(), compress(dead()))
    assert not model.model.layers[0].mlp.down_proj.weight.any()
    assert model(TOKENS).logits.isfinite().all()


def test_an_artifact_from_a_newer_release_is_named(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match=r"format 99.*Upgrade"):
        artifact.read(tmp_path)
