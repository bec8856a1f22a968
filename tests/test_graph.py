"""dvc.yaml against the code, and the direction of imports."""

import subprocess
import sys

import pytest
import stage_graph
import yaml
from stage_graph import ROOT

from stages.core import params, paths

STAGES = yaml.safe_load((ROOT / "dvc.yaml").read_text())["stages"]
EMBED = yaml.safe_load((ROOT / "embed/dvc.yaml").read_text())["stages"]
ALL = STAGES | {f"embed.{name}": stage for name, stage in EMBED.items()}
SOURCES = [file.relative_to(ROOT).as_posix() for file in (ROOT / "stages").rglob("*.py")]


def outputs(stage):
    entries = [entry for kind in ("outs", "metrics", "plots") for entry in stage.get(kind, [])]
    return {entry if isinstance(entry, str) else next(iter(entry)) for entry in entries}


def tracked(stage):
    return {k if isinstance(k, str) else f"{next(iter(k))}:" for k in stage.get("params", [])}


@pytest.mark.parametrize("name", ALL)
def test_a_stage_declares_exactly_what_it_uses(name):
    stage = ALL[name]
    assert stage["cmd"] == f"python -m stages.{name}"
    used = stage_graph.code(name) | stage_graph.artifacts(name)
    assert set(stage["deps"]) | outputs(stage) == used
    assert tracked(stage) == stage_graph.parameters(name)


def test_every_stage_file_is_a_stage():
    assert {file.stem for file in (ROOT / "stages").glob("[a-z]*.py")} == set(STAGES)
    assert {file.stem for file in (ROOT / "stages/embed").glob("[a-z]*.py")} == set(EMBED)


def test_every_parameter_is_tracked_by_a_stage():
    keys = {key for stage in STAGES.values() for key in tracked(stage)}
    keys |= {path.stem for path in (paths.SPEED_SETTINGS, paths.LM_EVAL_SETTINGS)}
    keys |= {"wandb"}  # It changes no result.
    keys |= {"model", "selection.prompts", "selection.similarity_model"}  # pinned
    assert [key for key in params.names() if not {key, key.split(".")[0]} & keys] == []


def test_no_parameter_has_a_name_that_the_run_cache_ignores():
    assert not {"size", "nfiles"} & {key.split(".")[-1] for key in params.names()}


def test_only_stage_files_read_parameters_and_nobody_imports_them():
    forbidden = {f"stages.{name}" for name in ALL}
    for file in SOURCES:
        imported = stage_graph.imported_modules(file)
        assert not imported & forbidden, file
        assert "core" not in file or "stages.core.params" not in imported, file


@pytest.mark.parametrize(
    ("library", "speaker"),
    [
        ("nncf", "quantizers"),
        ("openvino", "ir"),
        ("optimum", "ir"),
        ("lm_eval", "harness"),
        ("wandb", "tracking"),
        ("whowhatbench", "wwb_package"),
    ],
)
def test_one_module_speaks_to_each_library(library, speaker):
    def imports_it(file):
        return library in {name.split(".")[0] for name in stage_graph.imported_modules(file)}

    # The embedding model is no causal one, and has its own way into and out of OpenVINO.
    apart = {f"stages/core/embedding/{name}.py" for name in ("converting", "embedder")}
    assert list(filter(imports_it, set(SOURCES) - apart)) == [f"stages/core/{speaker}.py"]


def test_the_trainer_and_the_reported_prompts_reach_only_their_stages():
    training = [n for n, s in STAGES.items() if "stages/core/trainer.py" in s["deps"]]
    assert training == ["rotate", "finetune"]
    upstream, waiting = set(), ["finetune"]
    while waiting:
        name = waiting.pop()
        upstream.add(name)
        waiting += [n for n, s in STAGES.items() if outputs(s) & set(STAGES[name]["deps"])]
    for name in upstream - {"resolve"}:
        assert not any("wwb_" in dep for dep in STAGES[name]["deps"])
        assert not any(key.startswith("wwb") for key in STAGES[name].get("params", []))


@pytest.mark.parametrize("name", ["resolve", "rotate", "selection", "teacher", "lm_eval"])
def test_light_stages_import_no_torch(project, name):
    project.set({"finetune.objective": "sft"})
    project.run("resolve", "preflight")
    script = (
        f"import runpy, sys; sys.path.insert(0, {str(ROOT)!r}); "
        f"runpy.run_module('stages.{name}', run_name='__main__'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
