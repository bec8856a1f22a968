"""`compress` and `teacher`, stopped by any means and at any point, end as an unbroken run does."""

import errno
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
from killing import kill
from runs import BEFORE

from stages.core.model import forward, spilling
from stages.core.quant.gptq import fisher, sequential

SAVED = Path("out/checkpoints")


@pytest.fixture
def prepared(project, tmp_path, monkeypatch):
    """A bf16 model of three blocks, and two batches to calibrate on."""
    monkeypatch.setattr(spilling, "HOST_SHARE", 1)  # Other programs' memory sends nothing to disk.
    tiny.model(num_hidden_layers=3).bfloat16().save_pretrained(tmp_path / "deep")
    tiny.tokenizer().save_pretrained(tmp_path / "deep")
    project.set({"model": str(tmp_path / "deep"), "teacher.batch_size": 4})
    project.set({"compress.init": "gptq", "compress.calibration_samples": 24})
    project.set({"export.formats": ["gguf-codes"], "wwb.samples": 0})
    project.run(*BEFORE[:-1])
    return project


def finished(project, stage):
    project.run(stage)
    folder = Path("out", {"compress": "compressed/gguf-codes"}.get(stage, stage))
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    shutil.rmtree(folder)  # as DVC does before a stage
    assert list(SAVED.iterdir()) == []
    return files


def counted(monkeypatch, module, name, stop_at=0, stop=None):
    def spy(*args, **kwargs):
        calls.append(args)
        if len(calls) == stop_at:
            stop()
        return real(*args, **kwargs)

    real, calls = getattr(module, name), []
    monkeypatch.setattr(module, name, spy)
    return calls


@pytest.fixture
def always_due(monkeypatch):
    monkeypatch.setattr(spilling, "SAVE_SECONDS", 0)


def test_sensitivity_and_compress_survive_sigkill_in_each_pass(prepared, monkeypatch):
    written = counted(monkeypatch, spilling, "save_file")
    alone, unbroken = finished(prepared, "compress"), finished(prepared, "sensitivity")
    assert len(written) == 2 * (3 + 1)  # No activations, since memory holds them and it is quick.
    kill(
        "sensitivity",
        "model.spilling:write:4",  # forward: half of the second block
        "quant.gptq.fisher:fisher_gradient:2",
        "quant.gptq.fisher:_backward:2",  # its results in place, and its gradients not yet saved
        "quant.gptq.fisher:_backward:4",
    )
    backward = counted(monkeypatch, fisher, "_backward")
    prepared.run("sensitivity")
    assert {file.name: file.read_bytes() for file in Path("out/sensitivity").iterdir()} == unbroken
    kill(
        "compress",
        "model.spilling:save_file:1",  # the embeddings, written and not yet in place
        "quant.gptq.sequential:_round_group:6",  # half of the second block
        "model.spilling:write:2",  # its codes, and half of its outputs
    )
    rounded = counted(monkeypatch, sequential, "_round_block")
    assert finished(prepared, "compress") == alone
    assert not backward and [block.name[-1] for block, *_ in rounded] == ["1", "2"]


def test_teacher_survives_sigkill(prepared, monkeypatch):
    unbroken = finished(prepared, "teacher")
    kill(
        "teacher",
        "model.forward:hidden_states:3",
        "train.teacher_cache:_mark:2",
        "pipeline.artifacts:flush:1",
        "train.teacher_cache:_stored:2",
        preload=["pipeline.torchrun", "train.teacher_pass"],
    )
    batches = counted(monkeypatch, forward, "hidden_states")
    assert finished(prepared, "teacher") == unbroken
    assert len(batches) == 2  # of 7


def full_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("stop", "said"),
    [
        (full_disk, "No space left.*same command"),
        (lambda: signal.raise_signal(signal.SIGTERM), "130"),
    ],
)
@pytest.mark.parametrize(
    ("stage", "module", "name", "count"),
    [("compress", spilling, "save_file", 6), ("teacher", forward, "hidden_states", 4)],
)
def test_a_full_disk_or_a_signal_loses_only_the_step_under_way(
    prepared, monkeypatch, always_due, stage, module, name, count, stop, said
):
    calls = counted(monkeypatch, module, name)
    unbroken, whole = finished(prepared, stage), len(calls)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=said):
        counted(patch, module, name, count, stop)
        prepared.run(stage)
    assert finished(prepared, stage) == unbroken and len(calls) <= 2 * whole + 2


def test_a_damaged_working_file_is_named_and_not_used(prepared, monkeypatch, always_due, capsys):
    unbroken = finished(prepared, "compress")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        counted(patch, sequential, "_round_group", 6, full_disk)
        prepared.run("compress")
    os.truncate(next(SAVED.glob("*/rounding/streams.1/*")), 999)
    assert finished(prepared, "compress") == unbroken
    assert "truncated or damaged" in capsys.readouterr().out


def test_the_disk_for_the_working_files_is_checked_first(prepared, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    with pytest.raises(SystemExit, match=r"need \d.\d MB in out.*compress.calibration_samples"):
        prepared.run("compress")
    assert not list(SAVED.rglob("*.safetensors"))
