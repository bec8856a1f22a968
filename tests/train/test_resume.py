"""Training that is stopped, by any means and at any point, ends as an unbroken run does."""

import errno
import itertools
import os
import shutil
import signal
from pathlib import Path
from unittest.mock import Mock

import filelock
import numpy as np
import psutil
import pytest
import tiny
from killing import kill
from runs import BEFORE, stopped_after
from safetensors.torch import load_file

from stages.core import paths, running
from stages.core.pipeline import resuming
from stages.core.train import checkpoints, snapshots

TUNED = Path("out/tuned/openvino")
RESULTS = ["weights.safetensors", "manifest.json", "loss.csv", "validation.csv"]
SAVED = Path("out/checkpoints")


@pytest.fixture
def unbroken(project):
    """The results of nine steps in three epochs, of which the last five have frozen codes."""
    values = {"epochs": 3, "frozen_share": 5 / 9, "checkpoint_seconds": 1e-9}
    project.set({f"finetune.{key}": value for key, value in values.items()})
    project.run(*BEFORE)
    return finished(project)


def finished(project):
    project.run("finetune")
    files = [project.read(TUNED / name) for name in RESULTS]
    shutil.rmtree(TUNED)  # as DVC does before a stage
    return files


def test_a_run_goes_on_from_each_step(project, unbroken, steps):
    for count in [0] + [1] * 8:
        stopped_after(project, steps, count)
    assert finished(project) == unbroken and steps.taken == 1
    assert list(SAVED.iterdir()) == []


def test_sigkill_in_steps_validation_and_writes(project, unbroken, steps):
    points = [
        "train.snapshots:write:2",  # the first checkpoint, half written
        "train.loop:take_step:3",
        "train.loop:validate:1",
        "train.snapshots:write:1",  # a new best state, half written
        "pipeline.artifacts:flush:5",  # all tensors in place, and the progress not yet
        "train.loop:take_step:4",
        "train.snapshots:write:2",
        "quant.artifact:write_part:1",  # the result, half written
    ]
    preload = ["train.tuning", "train.session", "train.trainable.quantizers", "pipeline.torchrun"]
    kill("finetune@openvino", *points, preload=preload)
    steps.taken = 0
    assert finished(project) == unbroken and steps.taken == 0
    assert list(SAVED.iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_under_way_and_fails(project, unbroken, steps, number):
    project.set({"finetune.checkpoint_seconds": 0})
    steps.taken, steps.before = 0, {5: lambda: signal.raise_signal(number)}
    before = signal.signal(number, signal.default_int_handler)  # A background job ignores Ctrl-C.
    with pytest.raises(SystemExit) as stopped:
        project.run("finetune")
    signal.signal(number, before)
    assert stopped.value.code == 130 and not (TUNED / "manifest.json").exists()
    assert finished(project) == unbroken and steps.taken == 9


def test_a_full_disk_keeps_the_last_checkpoint(project, unbroken, steps, monkeypatch):
    def full(folder, *_):
        folder.mkdir()
        (folder / "half").touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        steps.taken, steps.before = 0, {6: lambda: patch.setattr(snapshots, "write", full)}
        with pytest.raises(SystemExit, match=r"No space left.*goes on from the last checkpoint"):
            project.run("finetune")
    assert not list(SAVED.glob("*/*/half"))
    assert finished(project) == unbroken and steps.taken == 6 + 4


def test_a_damaged_checkpoint_is_named_and_not_used(project, unbroken, steps, capsys):
    stopped_after(project, steps, 5)
    os.truncate(next(SAVED.glob("*/step-*/*.safetensors")), 999)
    assert finished(project) == unbroken and steps.taken == 9
    assert "truncated or damaged" in capsys.readouterr().out


@pytest.mark.parametrize("change", ["parameter", "input", "code"])
def test_state_from_anything_else_is_not_picked_up(project, unbroken, steps, monkeypatch, change):
    stopped_after(project, steps, 5)
    if change == "parameter":
        project.set({"lr": 1e-3})
    elif change == "input":
        project.set({"compress.group_size": 64})
        project.run("compress")
    else:
        shutil.copytree(tiny.ROOT / "stages", "stages")
        shutil.copy(tiny.ROOT / "dvc.yaml", ".")
        Path("stages/core/train/chunked_loss.py").write_text("EDITED = True")
        monkeypatch.setattr(paths, "ROOT", Path.cwd())
        monkeypatch.setattr(running, "inspect", Mock(getfile=lambda _: "stages/finetune.py"))
    finished(project)
    assert steps.taken == 9 and len(list(SAVED.iterdir())) == 1


def test_two_trainers_cannot_share_a_state(project, unbroken, steps):
    def second_trainer():
        with pytest.raises(filelock.Timeout):
            resuming.file_lock(next(SAVED.glob("*.lock")))

    steps.taken, steps.before = 0, {3: second_trainer, 4: second_trainer}
    assert finished(project) == unbroken and not steps.before


def test_an_edit_meanwhile_fails_the_stage_and_loses_nothing(project, unbroken, steps):
    steps.taken, steps.before = (
        0,
        {2: lambda: project.set({"finetune.warmup": 0.3, "wwb.samples": 2})},
    )
    with pytest.raises(
        SystemExit, match=r"^error: finetune.warmup changed while finetune@openvino ran"
    ):
        project.run("finetune")
    project.set({"finetune.warmup": 0.1})
    assert finished(project) == unbroken and steps.taken == 9


def test_checkpoints_come_by_the_clock(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints.time, "monotonic", itertools.count(0, 40).__next__)
    saved = checkpoints.Checkpoints(tmp_path, seconds=100)
    assert [saved.due() for _ in range(3)] == [False, False, True]


def test_a_resumed_run_keeps_its_microbatches_whatever_is_free(
    project, unbroken, steps, monkeypatch, capsys
):
    stopped_after(project, steps, 5)
    capsys.readouterr()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: Mock(total=2**34, available=2**21))
    assert finished(project) == unbroken and steps.taken == 4
    assert "with gradient checkpointing" not in capsys.readouterr().out
    finished(project)
    assert "microbatches of 1, with gradient checkpointing" in capsys.readouterr().out


def test_a_checkpoint_holds_no_frozen_codes(project, steps):
    project.set({"finetune.frozen_share": 1})
    project.run(*BEFORE)
    stopped_after(project, steps, 4)
    stored = [t for file in SAVED.rglob("*.safetensors") for t in load_file(file).values()]
    assert stored and all(tensor.is_floating_point() for tensor in stored)


def test_a_run_that_ran_out_of_memory_goes_on_with_lower_settings(project, unbroken, steps):
    stopped_after(project, steps, 5)
    project.set({"finetune.microbatch_size": 1, "finetune.gradient_checkpointing": True})
    project.set({"finetune.checkpoint_seconds": 60, "finetune.sharding": "fsdp"})
    found, expected = (
        np.loadtxt(one[-2].splitlines()[1:], delimiter=",") for one in (finished(project), unbroken)
    )
    assert steps.taken == 4
    np.testing.assert_allclose(found, expected, rtol=1e-3)
