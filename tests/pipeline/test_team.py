"""A GPU box, a remote, a laptop and a CI job, with real DVC and by the manual's commands."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest
import real_dvc
import tiny
import yaml
from packaging.requirements import Requirement
from real_dvc import commit, ran, scores, shell

LAPTOP = "../laptop"


def blocks(page, language):
    text = (tiny.ROOT / "docs" / page).read_text("utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def bash(script, folder=None, **environment):
    command = ["bash", "-eo", "pipefail", "-c", script]
    env = os.environ | environment
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def by_the_manual(first_words, folder=None, page="team.md"):
    (script,) = (block for block in blocks(page, "sh") if block.startswith(first_words))
    done = bash(script.replace("/mnt/store", str(Path("../store").resolve())), folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def checked():
    done = bash("quantmill check --json", LAPTOP)
    said = json.loads(done.stdout)
    assert said["status"] == done.returncode
    return said


def share(monkeypatch):
    """Runs the pipeline and an experiment on the box, and clones it as if on another CPU."""
    shutil.copy(tiny.ROOT / "requirements.txt", ".")
    commit()
    shell("git init --bare ../origin")
    shell(f"git remote add origin {Path('../origin').resolve()}")
    shell("git push --set-upstream origin HEAD")
    by_the_manual("dvc remote add")
    by_the_manual("dvc exp run --name")
    experiment = scores()
    shell("git checkout .")
    shell(f"git clone ../origin {LAPTOP}")
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    return experiment


def assert_a_clone_repeats_nothing(experiment, gate, verdict):
    laptop = tiny.Project(Path(LAPTOP))
    assert real_dvc.stages_in(by_the_manual("dvc pull --run-cache", LAPTOP)) == ["resolve"]
    assert shell("git status --porcelain", LAPTOP) == ""
    assert checked()["passed"] is scores()["passed"]

    by_the_manual("dvc exp pull", LAPTOP)
    assert scores(LAPTOP) == experiment != scores()
    shell("git checkout .", LAPTOP)
    # No remote holds the metrics, so they are written again.
    assert ran("dvc exp run -S lr=1e-3", LAPTOP) <= {"resolve", "evaluate"}
    assert scores(LAPTOP) == experiment
    shell("git checkout .", LAPTOP)
    shell("dvc checkout", LAPTOP)

    # The laptop has the model at another path, and then not at all.
    model = Path(yaml.safe_load(laptop.read("params.yaml"))["model"])
    elsewhere = model.rename(model.with_name("elsewhere"))
    laptop.set({"model": str(elsewhere)})
    assert ran("dvc repro", LAPTOP) <= {"resolve", *verdict}
    shutil.rmtree(elsewhere)
    laptop.set(gate)
    assert ran("dvc repro --allow-missing", LAPTOP) == {"resolve", *verdict}
    said = checked()
    assert said["status"] == 1 and str(elsewhere) in said["absent"]
    assert gate.items() <= {(g["name"], g["limit"]) for g in said["gates"] if not g["holds"]}


def light_environment(folder, packages):
    """Links these packages and all that they require into a new environment, for pip to find."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    waiting, seen = [Requirement(name) for name in packages], set()
    while waiting:
        wanted = waiting.pop()
        package = metadata.distribution(wanted.name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
        for extra in {"", *wanted.extras}:
            if (package.name, extra) not in seen:
                seen.add((package.name, extra))
                needs = map(Requirement, package.requires or ())
                waiting += [r for r in needs if not r.marker or r.marker.evaluate({"extra": extra})]
    for program in ("pip", "dvc"):
        (folder / "bin" / program).write_text(f'#!/bin/sh\nexec python -m {program} "$@"\n')
        (folder / "bin" / program).chmod(0o700)
    return site


def assert_the_ci_job_gates_a_merge(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    (wheel,) = WheelBuilder(str(tiny.ROOT)).build(directory=str(tmp_path), versions=["standard"])
    script = yaml.safe_load(*blocks("team.md", "yaml"))["jobs"]["verdict"]["steps"][-1]["run"]
    packages = re.search(r"requirements\.txt (.+)", script)[1].split()
    site = light_environment(tmp_path / "venv", [*packages, "pip"])
    assert not [n for n in ("torch", "transformers", "openvino") if (site / n).exists()]
    script = script.replace("-m venv", "-m venv --without-pip").replace("out/model", "out/gguf")
    environment = {"QUANTMILL": wheel, "PIP_NO_INDEX": "1", "PYTHONPATH": ""}
    shell("git clone ../origin ../ci")
    done = bash(script, "../ci", **environment)
    assert done.returncode == 0 and "PASSED" in done.stdout, done.stdout + done.stderr

    # A run that stops early commits a dvc.lock with the new parameters.
    tiny.Project(Path("../ci")).set({"lr": 0.5})
    shell("dvc repro resolve", "../ci")
    commit("../ci")
    done = bash("source ../venv/bin/activate; quantmill check", "../ci", **environment)
    assert done.returncode == 2 and "have changed: lr. Run `dvc repro`" in done.stderr


def assert_the_tables_fit_a_screen():
    shell("dvc exp apply faster")
    lines = by_the_manual("dvc metrics diff --targets", page="experiments.md").splitlines()
    assert len(lines) <= 40 and max(map(len, lines)) <= 100
    assert any(" kl " in line for line in lines) and any("faster" in line for line in lines)
    assert "verdict.json" not in shell("dvc metrics diff")


def assert_only_this_recipes_artifacts_are_judged(repository):
    repository.set({"lr": 0.5})
    shell("dvc repro resolve")
    said = shell("dvc repro --single-item evaluate", status=255)
    assert "has not run with these parameters" in said
    shell("git checkout .")


@pytest.fixture
def own_model(checkpoint, tmp_path):
    return {"model": str(shutil.copytree(checkpoint, tmp_path / "model"))}


def test_the_box_computes_once(repository, own_model, imported, tmp_path, monkeypatch):
    repository.set(own_model | {"export.formats": ["gguf"], "compress.init": "gptq"})
    experiment = share(monkeypatch)
    assert_the_ci_job_gates_a_merge(tmp_path)
    assert_the_tables_fit_a_screen()
    assert_only_this_recipes_artifacts_are_judged(repository)
    assert_a_clone_repeats_nothing(experiment, {"gates.max_kl": 1e-9}, {"evaluate"})


def test_so_it_does_for_embeddings(embedding, own_model, tmp_path, monkeypatch, request):
    real_dvc.set_up(tiny.ROOT / "embed", tmp_path, monkeypatch)
    request.getfixturevalue("imported")
    embedding.set(own_model)
    experiment = share(monkeypatch)
    assert_a_clone_repeats_nothing(experiment, {"gates.min_spearman": 1}, {"export", "evaluate"})
