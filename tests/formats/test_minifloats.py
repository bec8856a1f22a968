"""The entries `nvfp4`, `nvfp4a16` and `fp8`, held against the compressed-tensors library."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean

import emulated_gpu
import families
import pytest
import tiny
import torch
from codes import export_in, write
from runs import STAGES
from safetensors import safe_open

from benchmarks import in_memory, llm_compressor
from stages.core.errors import UserError
from stages.core.evaluation import scorer
from stages.core.formats import settings as formats
from stages.core.formats.compressed_tensors import families as in_vllm
from stages.core.formats.compressed_tensors.minifloats import E2M1, E4M3, FP8, NVFP4
from stages.core.model import devices, forward, loading, original_model, weight_files
from stages.core.pipeline.settings import Params
from stages.core.quant import activations, artifact, compression, planning, schemes
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.grid import round_to_nearest

CPU = torch.device("cpu")
ENTRIES = ["nvfp4a16", "nvfp4", "fp8"]
DATA = tiny.random_examples([48] * 16 + [20])
TOKENS = torch.randint(2, 300, (4, 40), generator=torch.Generator().manual_seed(1))
# What llm-compressor 0.15 wrote for two of `MODELS`, with the recipes of the benchmark.
RECORDED = json.loads(Path(__file__).with_name("llm_compressor_tensors.json").read_text())
MODELS = {
    "ministral": {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
    "qwen3_moe": {"num_hidden_layers": 1, "num_experts": 2},
}


@pytest.fixture(autouse=True)
def uncompiled():
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        yield


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives a family's checkpoint, its codes for an entry, and their export."""

    @cache
    def measured(family):
        folder = tmp_path_factory.mktemp(family)
        if family not in tiny.ARCHITECTURES:
            checkpoint = families.save(folder / "model", family, **MODELS.get(family, {}))
        else:
            model = uneven(tiny.model(family, mlp_bias=True))
            model.bfloat16().save_pretrained(checkpoint := folder / "model")
            tiny.tokenizer().save_pretrained(checkpoint)
        in_memory.measure(folder / "measured", loading.load_mapped(checkpoint), DATA, CPU)
        return checkpoint, folder / "measured"

    @cache
    def exported(family, entry, **compress):
        (checkpoint, sensitivities), folder = measured(family), tmp_path_factory.mktemp(entry)
        p, model = Params(compress=compress), loading.load_mapped(checkpoint)
        method = compression.Method(p.compress.init, DATA, sensitivities, p.compress)
        result = compression.quantize(model, {}, plan(model, entry, p).grids, method, CPU, folder)
        export = export_in(folder, entry, checkpoint)
        write(export, codes := artifact.read(result, export.entry.grids.grid))
        return checkpoint, codes, export

    return exported


def uneven(model):
    """Some channels are far larger than others, as in a trained model, and no bias is 0."""
    for name, weight in families.varied(model).named_parameters():
        if name.endswith(("input_layernorm.weight", "post_attention_layernorm.weight")):
            weight *= torch.randn_like(weight).mul(0.7).exp()
    return model


def plan(model, name, p):
    entry, inventory = formats.parse(name), schemes.inventory_of(model)
    return planning.make(entry.grids.menu(entry, p, model, inventory, {}), inventory)


def logits(checkpoint, changes=None):
    """It is the model that answers, whose layers have been replaced by faster ones."""
    return original_model.load(checkpoint, devices.CPU, {}, changes)(TOKENS, use_cache=False).logits


def error(checkpoint, export):
    return forward.relative_error(
        logits(checkpoint, scorer.as_served(export, CPU)), logits(checkpoint)
    )


def test_values_round_as_in_torch_and_the_library_with_ties_too():
    from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA

    values = torch.cat([torch.arange(-2048, 2049) * step for step in (2**-11, 2**-6, 0.25)])
    in_range = values.clamp(-448, 448)
    assert torch.equal(E4M3.nearest(values.clone()), in_range.to(torch.float8_e4m3fn).float())
    assert torch.equal(E2M1.nearest(values.clone()), FP4_E2M1_DATA.cast_to_fp4(values.clone()))


@pytest.mark.parametrize("grid", [NVFP4(4, 16, True), FP8(8, 64, True)])
def test_a_decisions_margin_is_what_the_level_on_the_other_side_would_add(grid):
    every_byte = torch.arange(256, dtype=torch.uint8)
    levels = 0.375 * grid.decoded(every_byte).nan_to_num().unique()
    values = levels[-1] * torch.linspace(-0.999, 0.999, 4000) ** 5
    around = levels[torch.bucketize(values, levels)[:, None] - torch.arange(2)]
    errors, places = (values[:, None] - around).square().sort()
    nearest, margins = grid.decisions(values, [torch.tensor(0.375)])
    torch.testing.assert_close(nearest, around.gather(1, places)[:, 0])
    torch.testing.assert_close(margins, errors[:, 1] - errors[:, 0], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("grid", [NVFP4(4, 16, True), FP8(8, 64, True)])
def test_searched_scales_beat_the_plain_ones_and_leave_weights_exact_in_bf16(grid):
    groups = torch.randn(50, 64, generator=torch.Generator().manual_seed(0))
    groups = groups.unflatten(-1, (-1, grid.group_size))
    (best,) = grid.fit(groups, torch.ones(groups.shape[1:]), (), 1)
    searched, plain = (grid.pack(groups, [s]).dequantize() for s in (best[0], *grid.span(groups)))
    assert searched.dist(groups.flatten(1)) < 0.9 * plain.dist(groups.flatten(1))
    assert torch.equal(searched, searched.bfloat16().float())


@pytest.mark.parametrize("grid", [NVFP4(4, 16, True), FP8(8, 64, True)])
def test_zeros_and_tiny_rows_stay_finite(grid):
    weight = torch.randn(4, 64) * torch.tensor([[1e3], [1e-2], [1e-12], [0]])
    rounded = round_to_nearest(weight, grid)
    errors = (rounded.dequantize() - weight).norm(dim=1)
    assert (errors <= 0.15 * weight.norm(dim=1) + 1e-9).all()
    assert torch.equal(grid.stored_scales(rounded.scales.float() * 1.02), rounded.scales)
    assert not grid.input_rounding(None)(torch.zeros(3, 64)).any()


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("family", MODELS)
def test_the_tensors_are_llm_compressors_and_the_library_unpacks_ours(made, family, entry):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    checkpoint, codes, export = made(family, entry)
    with safe_open(export.folder / "model.safetensors", "pt") as file:
        parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        described = {name: f"{part.get_dtype()} {part.get_shape()}" for name, part in parts.items()}
    assert described == RECORDED[family][entry]

    config = json.loads((export.folder / "config.json").read_text())["quantization_config"]
    (scheme,) = QuantizationConfig.model_validate(config).config_groups.values()
    library = BaseCompressor.get_value_from_registry(config["format"])
    stored = weight_files.mapped(export.folder)
    read = export.entry.reader.weights(export, loading.load_mapped(checkpoint), CPU)
    for name, weight in codes.replacements().items():
        assert torch.equal(read[name]().float(), weight()), name
        if name in codes.tensors:
            layer = name.removesuffix("weight")
            own = {key.removeprefix(layer): t for key, t in stored.items() if key.startswith(layer)}
            assert torch.equal(library.decompress(own, scheme)["weight"].float(), weight()), name


@pytest.mark.parametrize(
    ("entry", "compress"),
    [(entry, {}) for entry in ENTRIES]
    + [("nvfp4", {"init": "rtn"})]
    + [(entry, {"keep_8bit": "*.0.*.k_proj"}) for entry in ENTRIES[:2]],
)
def test_transformers_gives_our_logits_with_the_activations_rounded(made, entry, compress):
    checkpoint, codes, export = made("llama", entry, **compress)
    theirs = llm_compressor.unpacked(export.folder)(TOKENS, use_cache=False).logits
    ours = logits(checkpoint, scorer.as_served(export, CPU))
    alone = logits(checkpoint, lambda _: codes.replacements())
    # An activation that lies on a tie may fall either way, and then moves the tokens after it.
    apart = (theirs - ours).norm(dim=-1) / ours.norm(dim=-1)
    assert apart.median() < 1e-5
    exact = llm_compressor.unpacked(export.folder, weights_alone=True)(TOKENS, use_cache=False)
    assert forward.relative_error(exact.logits, alone) < 1e-5
    assert (forward.relative_error(alone, ours) > 0.01) == (entry != "nvfp4a16")
    in_fp8 = {name.split(".")[-2] for name, w in codes.tensors.items() if w.scheme.bits == 8}
    assert "keep_8bit" not in compress or in_fp8 == {"q_proj", "k_proj", "v_proj"}


@pytest.mark.parametrize(
    "family", ["llama", "phi3", "gemma2", "qwen3_moe", "qwen3_5_text", "granite_hybrid"]
)
def test_gptq_beats_plain_rounding_and_shares_the_global_scales(made, family):
    (checkpoint, codes, export), plain = made(family, "nvfp4"), made(family, "nvfp4", init="rtn")
    assert error(checkpoint, export) < error(checkpoint, plain[2])
    # In a random model most of that is the inputs' noise, which would hide a fault in the weights.
    fitted, nearest = (
        forward.relative_error(
            logits(checkpoint, lambda _, c=c: c.replacements()), logits(checkpoint)
        )
        for c in (codes, plain[1])
    )
    assert fitted < 0.9 * nearest
    assert codes.weights
    for written in (export, plain[2]):
        seen = {}
        for name, scale in weight_files.mapped(written.folder).items():
            layer, _, key = name.rpartition(".")
            place = in_vllm.fused(layer), key
            assert "global" not in key or seen.setdefault(place, scale) == scale, name


def test_experts_round_their_inputs_as_their_own_layers_would(made):
    checkpoint, codes, export = made("qwen3_moe", "nvfp4")

    def layer_by_layer(model):
        for name, weight in codes.tensors.items():
            rounding = weight.scheme.input_rounding(weight)
            layer = model.get_submodule(name.removesuffix(".weight"))
            layer.register_forward_pre_hook(lambda _, args, rounding=rounding: rounding(args[0]))
        return codes.replacements()

    ours = logits(checkpoint, scorer.as_served(export, CPU))
    assert torch.equal(ours, logits(checkpoint, layer_by_layer))


@pytest.mark.parametrize(
    ("family", "init"), [("qwen3_moe", "rtn"), ("qwen3_moe", "gptq"), ("ministral", "gptq")]
)
def test_a_gpu_rounds_and_scores_as_well(made, family, init, tmp_path, monkeypatch):
    checkpoint, _, on_cpu = made(family, "nvfp4", **{"init": init} if init == "rtn" else {})
    p, gpu = Params(compress={"init": init}), emulated_gpu.GPU
    method = compression.Method(init, DATA, checkpoint.with_name("measured"), p.compress)
    export = export_in(tmp_path, "nvfp4", checkpoint)
    with emulated_gpu.emulated(monkeypatch):
        grids = plan(model := loading.load_mapped(checkpoint), "nvfp4", p).grids
        result = compression.quantize(model, {}, grids, method, gpu, tmp_path)
        write(export, artifact.read(result, export.entry.grids.grid))
        where, served = devices.Placement(gpu, torch.float32), scorer.as_served(export, gpu)
        model = original_model.load(checkpoint, where, {}, served)
        there = model(TOKENS.to(gpu), use_cache=False).logits.cpu()
    apart = forward.relative_error(there, logits(checkpoint))
    assert apart == pytest.approx(error(checkpoint, on_cpu), rel=0.1)


def test_a_gradient_passes_through_the_rounded_inputs():
    model, grid = torch.nn.Sequential(torch.nn.Linear(32, 4)), NVFP4(4, 16, True)
    activations.round_inputs(model, {"0.weight": round_to_nearest(model[0].weight, grid)})
    with torch.enable_grad():
        outputs = model(inputs := torch.randn(3, 32, requires_grad=True))
        outputs.sum().backward()
    rounded = grid.input_rounding(None)(inputs.detach())
    torch.testing.assert_close(outputs, rounded @ model[0].weight.T + model[0].bias)
    torch.testing.assert_close(inputs.grad, model[0].weight.sum(0).expand(3, -1))


def test_fused_layers_that_differ_in_a_global_scale_are_not_written(made, tmp_path):
    checkpoint, codes, _ = made("llama", "nvfp4")
    weight = codes.tensors[name := "model.layers.1.self_attn.k_proj.weight"]
    changed = QuantizedModel({name: replace(weight, input_scale=2 * weight.input_scale)})
    with pytest.raises(ValueError, match=r"fuses model\.layers\.1\.self_attn\.qkv_proj"):
        write(export := export_in(tmp_path, "nvfp4", checkpoint), codes | changed)
    assert not list(export.folder.iterdir())


def test_widths_that_16_does_not_divide_get_fp8_or_a_refusal():
    grids = plan(tiny.model(intermediate_size=72), "nvfp4", Params()).grids
    assert {n.split(".")[-2] for n, grid in grids.items() if grid.bits == 8} == {"down_proj"}
    with pytest.raises(UserError, match="Put fp8"):
        plan(tiny.model(hidden_size=72, intermediate_size=72), "nvfp4", Params())


def test_experts_get_fp8_only_where_vllm_runs_it(made):
    model = loading.load_mapped(made("qwen3_moe", "nvfp4")[0])
    p = Params(compress={"keep_8bit": "*.experts.1.up_proj"})
    grids = plan(model, "nvfp4", p).grids
    assert all((grid.bits == 8) == (".experts." in name) for name, grid in grids.items())
    with pytest.raises(UserError, match="names experts"):
        plan(model, "nvfp4a16", p)


def test_a_run_scores_tunes_and_delivers_them(project, capsys, monkeypatch):
    project.set({"export.formats": ENTRIES, "compress.init": "gptq", "compress.size_mb": 0.112})
    project.set({"finetune.epochs": 1, "wwb.samples": 0, "gates.max_kl": 1e-9})
    with torch.enable_grad():
        project.run(*STAGES)
    scores = json.loads(project.read("metrics/eval.json"))["formats"]
    assert scores["fp8"]["kl"] < scores["nvfp4a16"]["kl"] < scores["nvfp4"]["kl"]
    for name, entry in scores.items():
        card = Path(f"out/{name}/README.md").read_text()
        assert ("Weights alone" in card) == ("weights_only" in entry) == (name != "nvfp4a16")
        assert name == "nvfp4a16" or entry["weights_only"]["kl"] < 0.8 * entry["kl"]
        assert name == "fp8" or (entry["size_mb"] <= 0.112 and entry["bits_per_weight"] > 4.6)
        assert not entry["passed"]

    monkeypatch.setattr("sys.argv", ["llm_compressor"])
    capsys.readouterr()
    llm_compressor.main()
    table = capsys.readouterr().out
    for name, entry in scores.items():
        in_transformers = float(table.split(f"| `{name}` | ")[1].split()[0])
        assert in_transformers == pytest.approx(fmean(entry["kl_by_kind"].values()), rel=0.05)
