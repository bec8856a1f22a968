"""What each release stored opens today, and gives the same model.

format_1/ holds two tiny random checkpoints. In runs/, each format's folder has what its release
made of them with the parameters in changes.yaml. logits.safetensors has its two exports' logits at
the end of TOKENS. The third release kept format 2, and adds params_with_gguf_types.yaml.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from runs import STAGES
from safetensors.torch import load_file
from tiny import ROOT

from quantmill import cli, params_file
from stages.core import params
from stages.core.errors import UserError
from stages.core.formats.openvino import runtime, writer
from stages.core.model import devices, forward, loading, tuned_float
from stages.core.pipeline import artifacts
from stages.core.quant import migration

FIRST, SECOND = (Path(__file__).parent / f"format_{number}" for number in (1, 2))
RUNS = [*sorted(FIRST.glob("runs/*")), *sorted(SECOND.glob("runs/*"))]
TOKENS = torch.arange(5, 45, 5)[None]
CHANGELOG = (ROOT / "CHANGELOG.md").read_text("utf-8")


def restore(project, run):
    """Makes `project` a folder in which the run's release has got as far as `finetune`."""
    shutil.copytree(FIRST / ("phi3" if run.name == "awq" else "llama"), "model")
    shutil.copy(run.parents[1] / "params.yaml", "params.yaml")
    project.set(yaml.safe_load((run / "changes.yaml").read_text()))
    for folder in (run.with_name("gptq") / "tokens", *run.glob("*/")):
        shutil.copytree(folder, f"out/{folder.name}", dirs_exist_ok=True)


def error(run, export):
    model = runtime.compiled(Path("out/exports/openvino"), runtime.EXACT)
    expected = load_file(run / "logits.safetensors")[export]
    return forward.relative_error(runtime.logits(model, TOKENS)[-3:], expected)


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parents[1].name}-{run.name}")
def test_artifacts_give_the_exports_that_they_gave(project, run):
    restore(project, run)
    cli.main(["upgrade"])
    project.run("resolve", "preflight", "prepare", "export")
    assert error(run, "tuned_model") < 1e-4

    untuned = migration.read(Path("model"), Path("out/compressed/openvino"))
    logits = writer.torch_logits(Path("model"), untuned)(TOKENS)
    expected = load_file(run / "logits.safetensors")["initial_model"]
    assert forward.relative_error(logits[-3:], expected) < 1e-4


def test_the_changelogs_commands_give_an_old_folder_the_new_stages_and_its_model(project):
    restore(project, run := SECOND / "runs/reround")
    old = {
        "dvc.yaml": "stages: {export_tuned: {cmd: python -m stages.export_tuned}}",
        "stages/export_tuned.py": "",
        "stages/core/paths.py": "",
        "presets/qat.yaml": "gates: {max_kl: 0.16}",
        ".gitignore": "/out/\n",
    }
    for name, text in old.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    start = "git init -q; git config user.name Test; git config user.email test@example.com"
    start += f"; git add {' '.join(old)} params.yaml; git commit -q -m Start"
    search = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": ROOT}
    script = "\n".join([start, *re.findall(r"(?s)```sh\n(.*?)```", CHANGELOG)])
    subprocess.run(["bash", "-ec", script], env=os.environ | search, check=True)

    assert error(run, "tuned_model") < 1e-4
    assert contents("out/adapter") == contents(run / "adapter")
    assert contents("presets") == contents(ROOT / "presets")
    assert not Path("stages/export_tuned.py").exists()


def test_what_the_changelog_puts_in_place_of_a_stage_or_a_path_is_there(project):
    old = yaml.safe_load(project.read("params.yaml"))
    old["export"]["formats"], old["gguf"] = "gguf", {"types": ["Q8_0"]}
    Path("params.yaml").write_text(yaml.safe_dump(old))
    cli.main(["upgrade"])
    project.set({"export.formats": project.formats()[1:], "finetune.epochs": 1})
    project.run(*STAGES)

    table = CHANGELOG.split("### Commands and paths")[1].split("###")[0]
    now = " ".join(re.findall(r"(?m)^\|.*\|(.*)\|$", table))
    stages = set(re.findall(r"(?:dvc repro |--force |stages\.)(\w+)", now))
    paths = [name.replace("/F", "/gguf-Q8_0") for name in re.findall(r"`(\w+/\S+)`", now)]
    assert stages and stages <= set(STAGES)
    assert paths and [name for name in paths if not Path(name).exists()] == []
    assert {"plan", "schemes"} <= artifacts.read_manifest(Path("out/compressed/gguf-Q8_0")).keys()
    assert json.loads(project.read("metrics/eval.json"))["formats"]["gguf-Q8_0"]["kl"] > 0
    assert project.read("out/gguf/model.gguf") == project.read("out/gguf/Q8_0.gguf")


def test_moving_the_artifacts_loses_nothing_and_goes_on_after_a_crash(project):
    restore(project, run := SECOND / "runs/gptq")
    curves = {"loss.csv": b"step,loss\n1,2\n", "validation.csv": b"step,loss\n0,3\n"}
    Path("metrics").mkdir()
    for name, content in curves.items():
        Path("metrics", name).write_bytes(content)
    Path("out/compressed/openvino").mkdir()
    shutil.move("out/compressed/outside.safetensors", "out/compressed/openvino")
    for _ in range(2):
        cli.main(["upgrade"])
        assert contents("out/compressed/openvino") == contents(run / "compressed")
        assert contents("out/tuned/openvino") == contents(run / "tuned") | curves
        assert contents("metrics") == curves and not contents("out/tuned")

    shutil.copytree(FIRST / "runs/rtn/tuned", "out/tuned", dirs_exist_ok=True)
    cli.main(["upgrade"])
    assert contents("out/tuned/openvino") == contents(run / "tuned") | curves
    assert contents("out/tuned") == contents(FIRST / "runs/rtn/tuned")


def test_a_stored_adapter_merges_as_it_did():
    folder, model = SECOND / "runs/reround/adapter", loading.load_mapped(FIRST / "llama")
    stored = load_file(folder / "adapter_model.safetensors")
    merged = tuned_float.replacements(folder, model, devices.CPU.device)
    assert len(merged) == 7
    for name, make in merged.items():
        a, b = (stored[f"base_model.model.{name[:-7]}.lora_{key}.weight"] for key in "AB")
        assert b.any()
        torch.testing.assert_close(make(), model.get_parameter(name) + b @ a, rtol=0, atol=1e-7)


@pytest.mark.parametrize("file", [*FIRST.glob("params*.yaml"), *SECOND.glob("params*.yaml")])
def test_parameters_keep_their_values(project, file):
    shutil.copy(file, "params.yaml")
    cli.main(["upgrade"])
    loaded = params_file.flat(params.load().model_dump(mode="json"))
    stored = params_file.flat(yaml.safe_load(file.read_text()))
    changed = {key: loaded.get(key) for key in stored if loaded.get(key) != stored[key]}
    assert loaded["export.formats"] == ["openvino"]
    for key in changed.keys() - {"export.formats", "gguf.types"}:
        assert changed[key] == "auto"
        # That one differs from `true` only below 4 bits, where no release tuned.
        assert key not in params.load().result_values().keys() - {"finetune.skip_calibrated"}


def test_a_tuned_artifact_with_no_weights_file_opens(tmp_path):
    run = FIRST / "runs/rtn"
    shutil.copy(run / "tuned/quantizers.safetensors", tmp_path)
    artifacts.write_manifest(tmp_path, epoch=2, validation={"loss": 0.1})
    opened, expected = (
        migration.read(FIRST / "llama", run / "compressed", tuned).parts()
        for tuned in (tmp_path, run / "tuned")
    )
    torch.testing.assert_close(opened, expected, rtol=0, atol=0)


@pytest.mark.parametrize("compressed", [FIRST / "runs/awq", SECOND / "runs/gptq"])
def test_a_tuned_artifact_of_another_run_is_refused(compressed):
    with pytest.raises(UserError, match="Run `dvc repro` to remake it"):
        migration.read(FIRST / "phi3", compressed / "compressed", FIRST / "runs/rtn/tuned")
