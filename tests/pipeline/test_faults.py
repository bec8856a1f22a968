"""Faults outside the parameters and the data files: each gets one message, and no traceback."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import huggingface_hub
import pytest
import tiny
import torch
from huggingface_hub.errors import GatedRepoError
from runs import BEFORE

from stages.core.data import examples
from stages.core.model import loading
from stages.core.pipeline import failures, pinning, resuming
from stages.core.train import loop, teacher_cache

TOKEN = "hf_" + "x" * 34


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.fixture
def project(project):
    """With a format that needs no trace."""
    project.set({"export.formats": ["gguf-codes"]})
    return project


def test_a_truncated_artifact_is_named(project):
    project.run(*BEFORE, "finetune")
    readers = {
        "out/tokens/train.tokens.npy": "teacher",
        "out/calibration/manifest.json": "compress",
        "out/teacher/train.npy": "finetune",
        "out/compressed/gguf-codes/model.layers.1.safetensors": "finetune",
        "out/tuned/gguf-codes/weights.safetensors": "export",
    }
    for name, stage in readers.items():
        whole = project.read(name)
        os.truncate(name, len(whole) // 2)
        with pytest.raises(SystemExit, match=f"^error: {name} is truncated"):
            project.run(stage)
        Path(name).write_bytes(whole)


@pytest.mark.parametrize(("size", "message"), [(5000, "is truncated"), (None, "has no model.safe")])
def test_broken_weights_are_refused_at_the_start(project, checkpoint, size, message):
    weights = Path(shutil.copytree(checkpoint, "model"), "model.safetensors")
    os.truncate(weights, size) if size else weights.unlink()
    project.set({"model": "model"})
    with pytest.raises(SystemExit, match=message):
        project.run("resolve", "preflight")


def test_a_gated_model_says_how_to_log_in(project, monkeypatch):
    response = httpx.Response(403, request=httpx.Request("GET", "https://hub.invalid"))
    refusal = GatedRepoError(f"403 for {TOKEN}", response=response)
    monkeypatch.setattr(huggingface_hub.HfApi, "repo_info", raising(refusal))
    pinning.REVISIONS.write_text(f"maker/model: {'a' * 40}")
    project.set({"model": "maker/model"})
    with pytest.raises(SystemExit, match=r"403 for \*\*\*.*accept its terms"):
        project.run("resolve", "preflight")


@pytest.mark.parametrize(("source", "last"), [("self", 2), ("data/train_prompts.txt", 4)])
def test_too_little_disk_is_refused_before_anything_costly(project, monkeypatch, source, last):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**5))
    project.set({"data.source": source})
    with pytest.raises(SystemExit, match=r"need 0.[12] MB in out/, and the disk has 0.1 MB"):
        project.run(*BEFORE[:last])
    project.set({"finetune.objective": "sft"})
    project.run(*BEFORE[:last])


def allocate_too_much(*_):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("stage", "module", "name", "fault", "message"),
    [
        ("finetune", loop, "accumulate", allocate_too_much, "Lower data.seqlen"),
        (
            "teacher",
            teacher_cache,
            "write",
            raising(torch.OutOfMemoryError("CUDA out of memory")),
            "Lower teacher.batch_size",
        ),
        (
            "references",
            loading,
            "load_mapped",
            raising(MemoryError()),
            "out of memory.*wwb.batch_size",
        ),
        ("tokenize", examples, "write", raising(OSError(errno.ENOSPC, "")), "the disk is full"),
    ],
)
def test_running_out_names_the_remedy(project, monkeypatch, stage, module, name, fault, message):
    project.run(*BEFORE[: (*BEFORE, "finetune").index(stage)])
    monkeypatch.setattr(module, name, fault)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        project.run(stage)


def test_an_interrupt_that_a_library_swallows_still_fails_the_stage(project, monkeypatch):
    def swallowing(*given):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        return write(*given)

    write = examples.write
    project.run(*BEFORE[:2])
    monkeypatch.setattr(examples, "write", swallowing)
    with pytest.raises(SystemExit) as stopped:
        project.run("tokenize")
    assert stopped.value.code == 130


def test_data_that_changed_after_it_was_pinned_is_not_used(project):
    project.run(*BEFORE[:2])
    project.set({"data.source": "data/eval_prompts.txt"})
    with pytest.raises(SystemExit, match=r"data.source or data.test changed after it was pinned"):
        project.run("tokenize")
    project.run("resolve")
    Path("data/eval_prompts.txt").write_text("other text")
    with pytest.raises(SystemExit, match=r"eval_prompts.txt changed after it was pinned"):
        project.run("tokenize")


def test_tokens_reach_no_message_and_no_parameter(project, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "an-odd-secret")
    with pytest.raises(SystemExit, match="Traceback") as bug:
        failures.run(raising(KeyError(f"{TOKEN} an-odd-secret https://me:word@hub.invalid")))
    assert str(bug.value).endswith("'*** *** https://***@hub.invalid'")

    project.set({"data.config": TOKEN})
    with pytest.raises(SystemExit, match="holds an access token") as refusal:
        project.run("resolve")
    assert TOKEN not in str(refusal.value) and not Path("out").exists()


def test_a_closed_pipe_ends_a_command_quietly():
    script = "from stages.core.pipeline import failures; failures.run(lambda: print(input()))"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = subprocess.Popen([sys.executable, "-c", script], cwd=tiny.ROOT, **pipes)
    command.stdout.close()
    assert command.communicate(b"PASSED\n")[1] == b"" and command.returncode == 141


def test_a_second_run_of_the_same_work_waits(tmp_path, capsys):
    order = []

    def second():
        with resuming.lock(tmp_path, "same"):
            order.append("second")

    with resuming.lock(tmp_path, "same"):
        (thread := threading.Thread(target=second)).start()
        while thread.is_alive() and "waiting" not in capsys.readouterr().out:
            thread.join(0.01)
        order.append("first")
    thread.join()
    assert order == ["first", "second"]


OWN_CODE = """
import pathlib
import transformers

pathlib.Path("it-ran").touch()

class OwnConfig(transformers.LlamaConfig):
    pass

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_remote_code_runs_only_when_allowed(project, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    folder = Path(shutil.copytree(checkpoint, "model"))
    (folder / "own.py").write_text(OWN_CODE)
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    project.set({"model": "model"})

    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(SystemExit, match=r"set runtime.trust_remote_code to true"):
        project.run("resolve", "preflight")
    (folder / "config.json").write_text(json.dumps(config))
    project.set({"export.formats": ["openvino"]})  # Its exporter loads the model by itself.
    project.run(*BEFORE, "export_float", "score_initial")
    assert not Path("it-ran").exists()

    # Transformers registers the classes for the rest of the process.
    project.set({"runtime.trust_remote_code": True})
    script = "import pathlib, sys, tiny; tiny.Project(pathlib.Path()).run(*sys.argv[1:])"
    environment = os.environ | {
        "PYTHONPATH": f"{tiny.ROOT}{os.pathsep}{tiny.ROOT / 'tests'}",
        "HF_MODULES_CACHE": str(tmp_path / "m"),
    }
    command = [sys.executable, "-c", script, *BEFORE, "export_float", "score_initial"]
    subprocess.run(command, env=environment, check=True)
    assert Path("it-ran").exists()
