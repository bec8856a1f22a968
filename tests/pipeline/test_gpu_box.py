"""What a first run meets on a GPU box, under a scheduler, in a container or with no network."""

import errno
import fcntl
import io
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from filelock import FileLock
from runs import BEFORE
from torch.distributed import run as torch_run

from stages.core import params
from stages.core.errors import UserError
from stages.core.model import devices
from stages.core.pipeline import failures, gpus, keys, resuming, torchrun
from stages.core.pipeline.sections import Runtime
from stages.core.quant import compression
from stages.core.train import teacher_cache, wandb_logging
from stages.core.train.settings import Wandb


@pytest.fixture
def project(project):
    """With a format that needs no trace."""
    project.set({"export.formats": ["gguf-codes"]})
    return project


def test_torch_is_told_to_compile_nothing_before_it_is_imported():
    script = "import stages, torch._native.common_utils as c; assert c.check_native_jit_disabled()"
    environment = {k: v for k, v in os.environ.items() if k != "TORCH_DISABLE_NATIVE_JIT"}
    subprocess.run([sys.executable, "-c", script], cwd=tiny.ROOT, env=environment, check=True)


@pytest.fixture
def two_gpus(monkeypatch, tmp_path):
    """Torch's account of them. Returns the list of those that were made current."""
    current = []
    monkeypatch.setenv("DVC_ROOT", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda n: SimpleNamespace(uuid=n))
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    yield current
    gpus._held.close()


def test_gpus_that_torch_cannot_use_are_refused(two_gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match=r"2 GPUs that torch cannot use.*driver"):
        devices.placement(Runtime())
    assert devices.placement(Runtime(device="cpu")) == devices.CPU


def test_cudnn_attention_is_off(two_gpus):
    torch.backends.cuda.enable_cudnn_sdp(True)
    devices.placement(Runtime())
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_experiments_share_the_gpus(two_gpus, tmp_path, monkeypatch, capsys):
    other = FileLock(tmp_path / ".dvc/tmp/gpus/0.lock")
    other.acquire()
    gpus.placement(Runtime())
    assert two_gpus == [1]

    launched = []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    monkeypatch.setattr(gpus.time, "sleep", lambda _: other.release())
    monkeypatch.setattr(
        torch_run, "run", lambda o: launched.append((o, os.environ["CUDA_VISIBLE_DEVICES"]))
    )
    torchrun.run("finetune@gguf", None, "auto", False, Runtime())
    assert "waiting for 2 GPUs" in capsys.readouterr().out
    assert launched[0][1] == "5,3" and gpus.visible([1]) == "3"
    assert launched[0][0].shutdown_timeout >= 300


@pytest.mark.parametrize(
    ("numbers", "forced"),
    [
        ([signal.SIGTERM] * 3, False),
        ([signal.SIGINT, signal.SIGTERM], False),
        ([signal.SIGINT] * 2, True),
    ],
)
def test_only_a_second_ctrl_c_skips_the_save(numbers, forced):
    saved, before = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), resuming.signals_handled(patient=True) as interrupted:
        for number in numbers:
            signal.raise_signal(number)
        saved.append(interrupted())
    signal.signal(signal.SIGINT, before)
    assert saved == ([] if forced else [True])


def test_a_kill_while_the_log_closes_loses_no_training(project, steps, monkeypatch):
    def closing_badly(*_):
        yield None
        raise UserError("killed")

    project.run(*BEFORE)
    with monkeypatch.context() as patch:
        patch.setattr(wandb_logging, "training", contextmanager(closing_badly))
        with pytest.raises(SystemExit, match="killed"):
            project.run("finetune")
    steps.taken = 0
    project.run("finetune")
    assert steps.taken == 0


def test_a_small_dev_shm_gets_its_own_advice():
    def nccl():
        raise RuntimeError(
            "NCCL error: ncclSystemError\nError while creating shared memory segment "
            "/dev/shm/nccl-x (size 9637888), error: No space left on device (28)"
        )

    with pytest.raises(SystemExit, match="--shm-size") as stopped:
        failures.run(nccl)
    assert "dvc gc" not in str(stopped.value)


def test_the_advice_for_compress_costs_only_that_stage(project, monkeypatch):
    def on_gpu(*given):
        if given[4].type == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(*given)

    project.run(*BEFORE[:-1])
    real, p = compression.quantize, params.load()
    before = {name: keys.of(name, p) for name in keys.keyed("resolve", p)}
    monkeypatch.setattr(gpus, "placement", lambda _: devices.Placement(torch.device("cuda"), None))
    monkeypatch.setattr(compression, "quantize", on_gpu)
    with pytest.raises(SystemExit, match=r"set compress\.device to cpu"):
        project.run("compress")
    project.set({"compress.device": "cpu"})
    project.run("compress")
    assert before == {name: keys.of(name, params.load()) for name in before}


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_mount_without_locks_draws_a_warning(project, monkeypatch, capsys, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    project.run(*BEFORE[:4])
    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(fcntl, "lockf", refuse)
    project.run("teacher")
    with Path("out/teacher/train.npy").open("r+b") as file:
        assert not teacher_cache._lock(file)
    assert capsys.readouterr().out.count("has no locks") == 2


TASK = """task: mine
dataset_path: json
dataset_kwargs: {data_files: {test: rows.jsonl}}
test_split: test
output_type: loglikelihood
doc_to_text: "{{question}}"
doc_to_target: " so"
metric_list: [{metric: perplexity}]
"""


def with_task(project, more=""):
    Path("tasks").mkdir()
    Path("tasks/mine.yaml").write_text(TASK + more)
    tiny.write_jsonl("tasks/rows.jsonl", [{"question": "Why is the sky blue?" * n} for n in (1, 2)])
    project.set({"lm_eval.tasks": "mine", "lm_eval.folder": "tasks"})


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("unsafe_code: true", "runs code that the model writes"),
        ("process_docs: !function no.such", "cannot be loaded"),
    ],
)
def test_a_task_that_cannot_run_is_refused_at_the_start(project, more, message):
    with_task(project, more)
    with pytest.raises(SystemExit, match=message):
        project.run("resolve", "preflight")


def test_likelihood_tasks_see_the_precision_of_the_kv_cache(project):
    with_task(project)
    project.set({"finetune.epochs": 0, "export.formats": ["openvino"]})
    project.run(*BEFORE, "finetune", "export")
    perplexities = set()
    for precision in ("f32", "u4"):
        project.set({"evaluate.kv_cache_precision": precision})
        project.run("lm_eval")
        metrics = json.loads(project.read("out/lm_eval/openvino/manifest.json"))["metrics"]
        perplexities.add(metrics["mine"]["perplexity"])
    assert max(perplexities) / min(perplexities) > 1.005


def test_a_terminal_in_ascii_can_show_the_example(project, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown := io.BytesIO(), "ascii"))
    project.run(*BEFORE[:4])
    sys.stdout.flush()
    assert rb"\u27e6" in shown.getvalue()


def test_closing_the_log_has_a_time_limit(project, monkeypatch):
    wandb, given = pytest.importorskip("wandb"), {}
    monkeypatch.setattr(wandb, "init", lambda **options: given.update(options))
    with wandb_logging.training((Wandb(project="p"), {}), (Path(), Path())):
        assert 0 < given["settings"].finish_timeout <= 600
