"""What the tests that run the real `dvc` share."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import forking
import pytest
import tiny


def shell(command, folder=None, status=0):
    done = subprocess.run(command.split(), cwd=folder, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr * bool(status)


def stages_in(log):
    return re.findall(r"Running stage '(.+)'", log)


def ran(command, folder=None):
    return set(stages_in(shell(command, folder)))


def scores(folder="."):
    return json.loads(Path(folder, "metrics/eval.json").read_bytes())


def append(name, text):
    with Path(name).open("a") as file:
        file.write(text)


def set_up(recipe, tmp_path, monkeypatch):
    """Makes the current folder a repository with the pipeline in the folder `recipe`."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path / "site-cache"))
    monkeypatch.setenv("COLUMNS", "200")
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "Test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.com")
    shutil.copytree(tiny.ROOT / "stages", "stages")
    shutil.copy(recipe / "dvc.yaml", ".")
    Path(".dvc").mkdir()
    for name in [".gitignore", ".dvcignore", ".dvc/config", ".dvc/.gitignore"]:
        shutil.copy(tiny.ROOT / name, name)
    shell("git init")
    shell("git config user.name Test")
    shell("git config user.email test@example.com")


def commit(folder=None):
    shell("git add --all", folder)
    shell("git commit -m more", folder)


@pytest.fixture
def repository(project, tmp_path, monkeypatch):
    set_up(tiny.ROOT, tmp_path, monkeypatch)
    # A relative path out of the repository, which an experiment's own copy does not have.
    shutil.copy("data/train_prompts.txt", tmp_path / "text.txt")
    project.set({"data.source": "../text.txt", "gates.min_top1": 0.1, "gates.min_similarity": 0.1})
    project.set({"gates.max_runaway": None})  # Four answers of six tokens cannot show that.
    return project


@pytest.fixture
def imported(monkeypatch):
    """Makes stages start quickly. It is the file with the packages that they have imported."""
    with forking.python() as folder:
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
        yield folder / "imported"


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))
