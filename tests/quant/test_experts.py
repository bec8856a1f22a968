"""Experts as linear layers: loading, GPTQ and the export."""

import json
from pathlib import Path

import codes
import families
import loopback
import pytest
import tiny
import torch
import transformers
from runs import BEFORE, column

from benchmarks import in_memory
from stages.core.data import batches, examples
from stages.core.formats.openvino import exporter, ir, runtime, tracing
from stages.core.model import forward, loading, streaming
from stages.core.pipeline import artifacts
from stages.core.quant import artifact
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.settings import Compress

EXPERTS = ["qwen3_moe", "mixtral", "gpt_oss", "granite_hybrid"]
CPU = torch.device("cpu")
DATA = tiny.random_examples([64] * 40 + [20, 33])
HELD_OUT = batches.collate(tiny.random_examples([64] * 8, seed=1), range(8), CPU).tokens


@pytest.fixture(scope="module", params=EXPERTS)
def saved(request, tmp_path_factory):
    return families.save(tmp_path_factory.mktemp("experts"), families.or_skip(request.param))


def quantized(checkpoint, work, init, samples=42, keep_8bit=()):
    settings = Compress(init=init, group_size=32, keep_8bit=keep_8bit)
    data = examples.join(DATA[index] for index in range(min(samples, len(DATA))))
    work.mkdir()
    result = in_memory.compress_in(
        work, lambda: loading.load_mapped(checkpoint), data, settings, CPU
    )
    return artifact.read(result), artifacts.read_manifest(result)


def logits(checkpoint, weights=None):
    return streaming.stream(loading.load_mapped(checkpoint), weights)(
        HELD_OUT, use_cache=False
    ).logits


def test_they_give_transformers_logits_and_stay_in_their_files(saved):
    native = transformers.AutoModelForCausalLM.from_pretrained(saved, dtype=torch.float32)
    assert (
        forward.relative_error(logits(saved), native(HELD_OUT, use_cache=False).logits.detach())
        < 1e-5
    )

    model = loading.load_mapped(saved)
    lines = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if str(saved) in line
    ]
    maps = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    for name, weight in model.named_parameters():
        assert weight.ndim == 1 or any(weight.data_ptr() in span for span in maps), name


def test_gptq_beats_plain_rounding_in_the_experts_themselves(saved, tmp_path):
    plain = quantized(saved, tmp_path / "rtn", "rtn")[0]
    experts = {name for name in plain.schemes() if sum(map(str.isdigit, name.split("."))) == 2}
    assert len(experts) >= 16
    # With 8 bits, the other layers leave the experts no errors to make up for.
    fitted = quantized(saved, tmp_path / "gptq", "gptq", 42, [*plain.schemes().keys() - experts])[0]
    errors = [
        forward.relative_error(
            logits(saved, {name: weights[name] for name in experts}), logits(saved)
        )
        for weights in (fitted.replacements(), plain.replacements())
    ]
    assert errors[0] < 0.95 * errors[1]


def test_an_expert_that_gets_no_token_is_rounded_well_and_counted(tmp_path):
    model = families.model("gpt_oss")
    model.get_parameter("model.layers.0.mlp.router.bias")[2] = -100
    model.save_pretrained(tmp_path / "model")
    rounded, notes = quantized(tmp_path / "model", tmp_path / "work", "gptq")
    assert notes["experts"] == {"total": 8, "too_few_tokens": 1}
    for layer in ("gate_up_proj", "down_proj"):
        name = f"model.layers.0.mlp.experts.2.{layer}.weight"
        original = loading.load_mapped(tmp_path / "model").get_parameter(name)
        assert forward.relative_error(rounded.tensors[name].dequantize(), original) < 0.12
    # Two sequences have too few tokens for any expert, however much padding is around them.
    assert (
        quantized(tmp_path / "model", tmp_path / "few", "gptq", 1)[1]["experts"]["too_few_tokens"]
        == 8
    )


def test_the_export_runs_them_from_4_bits_and_tracing_never_holds_them(
    saved, tmp_path, monkeypatch
):
    traced_sizes, write = [], exporter.write

    def counting(folder, model, *args, **options):
        traced_sizes.append(sum(w.numel() for w in model.parameters() if w.ndim == 3))
        write(folder, model, *args, **options)

    monkeypatch.setattr(exporter, "write", counting)
    tracing.write(tmp_path / "traced", saved)
    if "granite" not in json.loads((saved / "config.json").read_text())["model_type"]:
        assert traced_sizes == [2 * 4 * 3 * 16 * 128]
    in_float, export = (
        codes.export_in(tmp_path / name, "openvino", saved, tmp_path / "traced")
        for name in ("float", "rounded")
    )
    codes.write(in_float, QuantizedModel())
    assert ir.size_bytes(in_float.folder) < 1.05 * (saved / "model.safetensors").stat().st_size

    rounded = quantized(saved, tmp_path / "work", "rtn")[0]
    codes.write(export, rounded)
    running = runtime.compiled(export.folder, runtime.EXACT).request
    read = {
        (
            node.get_rt_info()["layerType"].astype(str),
            node.input(1).get_element_type().get_type_name(),
            tuple(node.input(1).get_shape()),
        )
        for node in running.get_compiled_model().get_runtime_model().get_ops()
        if node.get_rt_info()["layerType"].astype(str)
        in ("FullyConnected", "GatherMatmul", "MatMul")
        and node.input(1).get_partial_shape().is_static
    }
    of_experts = {kind for _, kind, shape in read if {96, 192} & {*shape}}
    assert of_experts == {"u4"}, read


@pytest.mark.parametrize(
    ("family", "values", "message"),
    [
        ("mixtral", {"finetune.sharding": "fsdp"}, "has experts.*Set finetune.sharding to ddp"),
        ("mixtral", {"compress.init": "awq"}, "has experts.*Set compress.init to gptq"),
        ("lfm2", {"rotate.method": "hadamard"}, "state-space layers.*Set rotate.method to none"),
        ("gemma3", {"rotate.method": "learned"}, "is multimodal.*Set rotate.method to none"),
    ],
)
def test_a_recipe_that_a_family_cannot_take_is_refused_from_the_config(
    project, family, values, message
):
    folder = families.save(Path("model"), families.or_skip(family))
    for file in set(folder.iterdir()) - {folder / "config.json"}:
        file.unlink()
    project.set({"model": "model"} | values)
    with pytest.raises(SystemExit, match=message):
        project.run("resolve", "preflight")


@pytest.mark.parametrize(
    ("family", "sharding"), [("qwen3_moe", "ddp"), ("lfm2", "fsdp"), ("gemma3", "fsdp")]
)
def test_two_ranks_learn_as_one_does(project, family, sharding):
    project.set({"model": str(families.save(Path("model"), families.or_skip(family)))})
    project.set({"finetune.sharding": sharding, "finetune.frozen_share": 0.5, "finetune.epochs": 1})
    project.set({"data.samples": 16, "data.seqlen": 8, "finetune.microbatch_size": 1})
    project.run(*BEFORE, "finetune")
    expected = column("loss", "loss")
    assert loopback.run("finetune@openvino") is None
    assert column("loss", "loss") == pytest.approx(expected, rel=1e-2)
