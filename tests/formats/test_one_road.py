"""Every format goes through the same stages, and gets the same scores and gates."""

import json
from pathlib import Path

import gguf
import pytest
import tiny
import torch
from runs import STAGES

from stages.core import paths
from stages.core.formats import settings as formats
from stages.core.quant import artifact

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
BUDGET = 0.7
# Each entry's file of weights.
BOUNDED = {
    "gguf-codes": "out/gguf_codes/model.gguf",
    "openvino": "out/model/openvino_model.bin",
    "compressed-tensors": "out/compressed_tensors/model.safetensors",
}
FILES = {"gguf-Q8_0": "out/gguf/Q8_0.gguf", **BOUNDED}
FILES |= {"gguf-0.75": "out/gguf/0.75.gguf", "gguf-F16": "out/gguf/F16.gguf"}
SCORES = {"similarity", "similarity_ci95", "runaway", "kl", "worst_kl", "top1", "perplexity"}
SCORES |= {"size_mb", "bits_per_weight", "initial", "tuning", "passed"}
UNGATED = {f"gates.{name}": None for name in ("min_similarity", "max_runaway", "min_top1")}


def verdict(project, values):
    project.set(values)
    project.run("resolve", "evaluate")
    return json.loads(project.read("metrics/eval.json"))


def failing(metrics):
    names = {name for name, scores in metrics["formats"].items() if not scores["passed"]}
    assert metrics["passed"] == (not names)
    return names


def test_every_entry_is_scored_bounded_gated_and_delivered_alike(project):
    project.set({"model": str(tiny.save(Path("m"), **WIDE, initializer_range=0.04))})
    project.set({"export.formats": list(FILES), "compress.size_mb": BUDGET, "finetune.epochs": 0})
    project.set(UNGATED | {"gates.max_kl": 1, "gates.max_worst_kl": 1})
    project.run(*STAGES)
    metrics = json.loads(project.read("metrics/eval.json"))
    entries = metrics["formats"]
    assert entries.keys() == FILES.keys() and not failing(metrics)
    first, of_the_run = (
        entries["gguf-Q8_0"],
        {"original", "kl_against", "prompts", "test_sequences"},
    )
    for key, score in first.items():  # Under `formats`, other models have only their main scores.
        is_model = key in ("initial", "baseline")
        assert score.items() < metrics[key].items() if is_model else score == metrics[key]
    assert metrics.keys() - first.keys() == {"formats", *of_the_run}
    for name, scores in entries.items():
        assert scores.keys() - {"runtime_kl", "baseline"} == first.keys() - {"baseline"}
        assert scores.keys() >= SCORES and 0 < scores["similarity"] < 1.0001
        assert ("runtime_kl" in scores, "baseline" in scores) == (
            name == "openvino",
            "F16" not in name,
        )
        assert scores["size_mb"] == pytest.approx(Path(FILES[name]).stat().st_size / 1e6, abs=1e-6)
        assert (0.98 * BUDGET < scores["size_mb"] <= BUDGET) == (name in BOUNDED), name
    assert BUDGET < entries["gguf-0.75"]["size_mb"] <= 0.75 < entries["gguf-Q8_0"]["size_mb"]
    assert entries["gguf-F16"]["kl"] < entries["gguf-Q8_0"]["kl"] < entries["gguf-0.75"]["kl"]
    files = {file.name for file in paths.GGUF.glob("*.gguf")}
    assert files == {"model.gguf", "Q8_0.gguf", "0.75.gguf", "F16.gguf"}
    assert project.read("out/gguf/model.gguf") == project.read("out/gguf/Q8_0.gguf")

    # Only `evaluate` runs again, so the files are now beyond the budget.
    assert failing(verdict(project, {"compress.size_mb": 0.6})) == set(BOUNDED)
    between = (
        entries["gguf-Q8_0"]["kl"] + min(entries[n]["kl"] for n in [*BOUNDED, "gguf-0.75"])
    ) / 2
    values = {"compress.size_mb": BUDGET, "gates.max_kl": between}
    assert failing(verdict(project, values)) == {*BOUNDED, "gguf-0.75"}
    assert failing(verdict(project, {"gates.max_kl": 1, "gates.max_size_mb": 0.1})) == set(FILES)

    values = {"export.formats": ["gguf-F16", "gguf-0.75"], "gates.max_size_mb": "auto"}
    metrics = verdict(project, values)
    assert metrics["size_mb"] == entries["gguf-F16"]["size_mb"] and metrics["passed"]
    assert project.read("out/gguf/model.gguf") == project.read("out/gguf/F16.gguf")
    assert not Path("out/gguf/Q8_0.gguf").exists()
    for folder in (paths.MODEL, paths.GGUF_CODES, paths.COMPRESSED_TENSORS):
        assert [file.name for file in folder.iterdir()] == ["manifest.json"]


def test_a_ggufs_scales_and_norms_learn_and_its_codes_stay(project):
    project.set({"model": str(tiny.save(Path("m"), **WIDE, initializer_range=0.04))})
    project.set({"export.formats": ["gguf"], "compress.size_mb": 0.4, "wwb.samples": 0})
    project.set({"data.samples": 96, "finetune.frozen_share": 0.0})
    project.run(*STAGES)
    metrics = json.loads(project.read("metrics/eval.json"))
    assert metrics["tuning"]["kept_epoch"] > 0 and metrics["kl"] < metrics["initial"]["kl"]
    assert 0.98 * 0.4e6 < Path("out/gguf/Q4_K_M.gguf").stat().st_size <= 0.4e6

    grid_of = formats.parse("gguf").grids.grid
    before, after = (artifact.read(f / "gguf", grid_of) for f in (paths.COMPRESSED, paths.TUNED))
    assert after.tensors
    for name, tuned in after.tensors.items():
        rounded = before.tensors[name]
        assert tuned.scheme == rounded.scheme and not torch.equal(tuned.scales, rounded.scales)
        for part in tuned.parts(name).keys() - {f"{name}/scales"}:
            assert torch.equal(tuned.parts(name)[part], rounded.parts(name)[part]), part
    files = (folder / "model.gguf" for folder in (paths.INITIAL_EXPORTS / "gguf", paths.GGUF))
    for rounded, tuned in zip(*(gguf.GGUFReader(file).tensors for file in files), strict=True):
        assert tuned.tensor_type == rounded.tensor_type
        if "norm" in tuned.name or tuned.tensor_type.name in ("Q2_K", "Q3_K", "Q4_K"):
            assert (tuned.data != rounded.data).any(), tuned.name


@pytest.mark.parametrize("entry", ["gguf", "gguf-Q8_0", "gguf-95"])
def test_a_gguf_that_cannot_learn_through_the_quantizers_is_refused(project, entry):
    project.set({"finetune.objective": "sft", "finetune.absorb": "quantizer"})
    project.set({"export.formats": ["openvino", entry]})
    with pytest.raises(SystemExit, match=rf"{entry} has grids.*absorb to reround.*gguf-codes"):
        project.run("resolve")
    for fix in (
        {"finetune.absorb": "reround"},
        {"finetune.absorb": "quantizer", "export.formats": ["openvino", "gguf-codes"]},
    ):
        project.set(fix)
        project.run("resolve")
