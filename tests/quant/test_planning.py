"""The plan: its optimum against brute force, and its sizes against real exports."""

import itertools
import json
import re
from pathlib import Path

import families
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from runs import BEFORE, STAGES

from stages.core import params, paths
from stages.core.data import batches, examples
from stages.core.errors import UserError
from stages.core.formats.openvino import ir
from stages.core.model import loading, streaming
from stages.core.pipeline import artifacts, keys
from stages.core.quant import artifact, compression, grid, planning, schemes, sensitivity
from stages.core.quant.planning import Knapsack
from stages.core.quant.settings import Compress
from stages.core.quant.tensor import Scheme

CPU = torch.device("cpu")
MEASURED = BEFORE[:-1]
UNITS = st.lists(
    st.lists(st.tuples(st.integers(0, 500), st.floats(0, 1)), min_size=1, max_size=3),
    min_size=1,
    max_size=5,
)


def totals(options):
    return tuple(map(sum, zip(*options, strict=True)))


@given(UNITS, st.integers(0, 900), st.integers(0, 60))
def test_the_knapsack_equals_brute_force(units, room, slack):
    every = [totals(options) for options in itertools.product(*units)]
    size = min(every)[0] + room
    fitting = [one for one in every if one[0] <= size]
    wanted = [one for one in fitting if one[0] >= size - slack] or fitting
    picks = Knapsack(units).best(size, slack)
    found = totals(unit[pick] for unit, pick in zip(units, picks, strict=True))
    assert found in wanted and found[1] == pytest.approx(min(cost for _, cost in wanted))


@given(UNITS, st.integers(0, 900))
def test_coarse_cells_never_overfill_it(units, room):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "_CELLS", 16)
        size = sum(min(unit)[0] for unit in units) + room
        picks = Knapsack(units).best(size, 0)
    assert sum(unit[pick][0] for unit, pick in zip(units, picks, strict=True)) <= size


@torch.no_grad()
def test_the_prediction_is_near_the_kl_that_rounding_one_weight_adds(tmp_path):
    model, data = tiny.model("qwen2"), tiny.random_examples([48] * 64)
    loaded = sensitivity.calibration(data, tmp_path, CPU)
    sensitivity.measure(model, loaded, 0, tmp_path, CPU)
    found = sensitivity.with_predictions(schemes.inventory_of(model), model, loaded, tmp_path)
    tokens = batches.collate(data, range(64), CPU).tokens
    exact, scheme = model(tokens).logits.log_softmax(-1), Scheme(4, 32, False)
    for name, matrix in found.items():
        rounded = grid.round_to_nearest(model.get_parameter(name), scheme).dequantize
        logs = streaming.stream(tiny.model("qwen2"), {name: rounded})(tokens).logits.log_softmax(-1)
        kl = float((exact.exp() * (exact - logs)).sum(-1).mean())
        # The errors of values add up over the tokens that attention averages, which it leaves out.
        assert (
            (0.15 if "v_proj" in name else 0.5) < matrix.predicted_kl(scheme, gptq=False) / kl < 2
        ), name


def test_gptq_is_predicted_to_gain_about_what_it_does(tmp_path):
    model, data = tiny.model("llama"), tiny.random_examples([48] * 80)
    train, tokens = (
        examples.join(data[i] for i in range(64)),
        batches.collate(data, range(64, 80), CPU).tokens,
    )
    loaded = sensitivity.calibration(train, tmp_path, CPU)
    sensitivity.measure(model, loaded, 0, tmp_path, CPU)
    found = sensitivity.with_predictions(schemes.inventory_of(model), model, loaded, tmp_path)
    exact, kl, predicted = model(tokens).logits.log_softmax(-1), {}, {}
    for init in ("gptq", "rtn"):
        settings, work = Compress(init=init, group_size=32), tmp_path / init
        work.mkdir()
        chosen = schemes.assign(model, settings)
        method = compression.Method(init, train, tmp_path, settings)
        made = compression.quantize(tiny.model(), {}, chosen, method, CPU, work)
        rounded = streaming.stream(tiny.model("llama"), artifact.read(made).replacements())
        kl[init] = float((exact.exp() * (exact - rounded(tokens).logits.log_softmax(-1))).sum())
        predicted[init] = planning.make(schemes.menu(found, settings, lambda *_: 0, 0), found).kl
    assert kl["gptq"] / kl["rtn"] / 2 < predicted["gptq"] / predicted["rtn"] < 1


def bits(**settings):
    chosen = schemes.assign(tiny.model("qwen2"), Compress(**settings))
    return {
        name.removesuffix(".weight").removeprefix("model."): s.bits for name, s in chosen.items()
    }


def test_settings_choose_what_gets_8_bits():
    def eight(**settings):
        return {name for name, count in bits(**settings).items() if count == 8}

    ends = {"embed_tokens", "lm_head"}
    assert eight() == eight(embedding_bits="auto") == ends
    assert eight(mode="int8") == set(bits()) and eight(embedding_bits=4) == set()
    assert eight(embedding_bits=4, keep_8bit="lm_head") == {"lm_head"}
    assert eight(keep_8bit=["*.0.mlp.down_proj", "*.1.*.v_proj.weight"]) == ends | {
        "layers.0.mlp.down_proj",
        "layers.1.self_attn.v_proj",
    }


def test_a_pattern_that_matches_nothing_is_refused_with_one_that_does(project):
    project.set({"compress.keep_8bit": ["*.down_proj", "q_proj"]})
    with pytest.raises(SystemExit, match="'q_proj', which matches no weight") as refusal:
        project.run("resolve", "preflight")
    project.set({"compress.keep_8bit": re.findall(r"as '(\*.*)' does", str(refusal.value))})
    project.run("resolve", "preflight")


def test_one_expert_in_8_bits_takes_its_stack_along():
    model = loading.skeleton(families.model("qwen3_moe").config)
    chosen = schemes.assign(model, Compress(keep_8bit=["*.0.mlp.experts.2.up_proj"]))
    eight = {name for name, one in chosen.items() if one.bits == 8 and "experts" in name}
    layers = itertools.product(range(4), ("gate", "up"))
    assert eight == {f"model.layers.0.mlp.experts.{n}.{kind}_proj.weight" for n, kind in layers}


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ("{size_mb: 9, mode: int8}", "set that to int4_asym"),
        ("{size_mb: 9, init: awq}", "compress.init to gptq"),
        ("{embedding_bits: 6}", "8, 4 or 'auto'"),
        ("{size_mb: 0}", "greater than 0"),
    ],
)
def test_settings_that_cannot_be_met_are_refused(settings, fix):
    with pytest.raises(UserError, match=fix):
        params.parse(f"compress: {settings}", "params.yaml")


def planned(project, size_mb, **more):
    """Returns the first entry's plan and grids."""
    project.set({"compress.size_mb": size_mb} | {f"compress.{k}": v for k, v in more.items()})
    project.run("resolve", "compress")
    folder = paths.COMPRESSED / project.formats()[0]
    return artifacts.read_manifest(folder)["plan"], artifact.read(folder).schemes()


def exported_bytes():
    model, traced = artifact.read(paths.COMPRESSED / "openvino"), paths.PREPARED / "openvino"
    ir.write(folder := Path("export"), traced / ir.TRACE, model)
    return ir.size_bytes(folder)


def test_a_sweep_over_budgets_measures_once_and_fills_each(project):
    project.set(
        {"compress.init": "gptq", "compress.calibration_samples": 24, "compress.size_mb": 1}
    )
    project.run(*MEASURED)
    key = keys.of("sensitivity", params.load())

    uniform, chosen = planned(project, None)
    assert chosen == schemes.assign(tiny.model(), Compress(group_size=32))
    with pytest.raises(SystemExit, match=r"at least [\d.]+ MB.*embedding_bits to auto") as refusal:
        planned(project, 0.01)
    least = float(re.search(r"at least ([\d.]+) MB", str(refusal.value))[1])
    predicted = []
    for size_mb in (least + 0.004, 0.08, 0.09):
        plan, _ = planned(project, size_mb)
        assert 0.99 * size_mb * 1e6 <= exported_bytes() <= size_mb * 1e6
        predicted.append(plan["kl"])
    assert predicted == sorted(predicted, reverse=True) and predicted[-1] < uniform["kl"]
    assert planned(project, least)[0]["size_bytes"] <= least * 1e6
    assert {one.bits for one in planned(project, 5)[1].values()} == {8}

    chosen = planned(project, least - 0.005, embedding_bits="auto")[1]
    assert chosen["model.embed_tokens.weight"].bits == 4
    chosen = planned(project, 0.085, fused_alike=True)[1]
    for layers in itertools.product("01", ["self_attn.[qkv]", "mlp.(gate|up)"]):
        pattern = re.compile(r"\.".join(layers))
        assert len({one for name, one in chosen.items() if pattern.search(name)}) == 1
    assert key == (keys.of("sensitivity", params.load()))


def test_for_compressed_tensors_the_layers_that_vllm_fuses_get_one_scheme(project):
    def fused(chosen):
        pairs = itertools.product("01", ["self_attn.[qkv]", "mlp.(gate|up)"])
        patterns = [re.compile(r"\.".join(pair)) for pair in pairs]
        return [{s for name, s in chosen.items() if pattern.search(name)} for pattern in patterns]

    project.run(*MEASURED)  # Plain rounding measures nothing.
    kept = ["*.0.*.k_proj", "*.1.*.up_proj"]
    assert [len(own) for own in fused(planned(project, None, keep_8bit=kept)[1])] == [2, 1, 1, 2]
    project.set({"export.formats": ["compressed-tensors"]})
    project.run("resolve", "prepare")
    found = fused(planned(project, None)[1])
    assert [[scheme.bits for scheme in own] for own in found] == [[8], [4], [4], [8]]

    project.set({"compress.size_mb": 0.12})
    project.run("sensitivity")
    for keep_8bit in ([], [kept[0], "*.embed_tokens"]):  # The embeddings stay in float here.
        assert {len(own) for own in fused(planned(project, 0.12, keep_8bit=keep_8bit)[1])} == {1}


@pytest.mark.parametrize(
    ("family", "more"),
    [("gpt2", {"compress.init": "rtn"}), ("llama", {"rotate.method": "hadamard"}), ("gemma3", {})],
)
def test_the_budget_counts_all_that_an_export_holds(project, tmp_path, family, more):
    save = families.save if family in families.ALL else tiny.save
    project.set({"model": str(folder := save(tmp_path / "model", families.or_skip(family)))})
    if family == "gpt2":  # Its biases would all be 0, and equal constants are stored once.
        families.varied(tiny.model(family)).save_pretrained(folder)
    project.set({"compress.init": "gptq", "compress.size_mb": 99} | more)
    project.run(*MEASURED)
    (least, _), *_, (most, _) = planned(project, 99, init="rtn")[0]["curve"]
    project.set({"compress.init": "gptq"} | more)
    planned(project, (size := (2 * least + most) // 3) / 1e6)
    assert 0.99 * size <= exported_bytes() <= size


MIXED = {
    "experts, rounded again": {"compress.size_mb": 0.47, "finetune.objective": "sft", "lr": 5e-3},
    "adapters": {"compress.size_mb": 0.075, "compress.embedding_bits": 4, "lr": 3e-4}
    | {"finetune.frozen_share": 0.5, "compress.fused_alike": True}
    | {"data.samples": 96, "data.validation_samples": 16},
    "int8": {"compress.mode": "int8", "finetune.objective": "sft", "finetune.absorb": "quantizer"},
}


@pytest.mark.parametrize("recipe", MIXED)
def test_mixed_schemes_are_tuned_exported_and_reported(project, tmp_path, recipe):
    if recipe.startswith("experts"):
        project.set({"model": str(families.save(tmp_path / "model", "qwen3_moe"))})
    project.set({"compress.init": "gptq", "compress.calibration_samples": 24} | MIXED[recipe])
    project.set({"wwb.samples": 0})
    project.run(*STAGES)  # Each export is held against torch.

    metrics, chosen = (
        json.loads(project.read("metrics/eval.json")),
        artifact.read(paths.COMPRESSED / "openvino").schemes(),
    )
    assert metrics["tuning"]["kept_epoch"] > 0
    assert artifact.read(paths.TUNED / "openvino").schemes().items() <= chosen.items()
    error = "kl_to_float" if "float" in metrics else "kl"
    assert metrics["initial"][error] < metrics["baseline"][error]
    assert metrics["baseline"]["size_mb"] == pytest.approx(metrics["size_mb"], rel=0.02)
    page = Path("out/report.html").read_text()
    if budget := MIXED[recipe].get("compress.size_mb"):
        assert {one.bits for one in chosen.values()} == {4, 8}
        assert 0.99 * budget <= metrics["size_mb"] <= budget
        assert f"predicted to go from {metrics['initial'][error]:.4f} to" in page
    dense = [one for name, one in chosen.items() if re.search(r"layers(?!.*experts\.[1-9])", name)]
    assert page.count('"eight">8b<') == sum(one.bits == 8 for one in dense)
