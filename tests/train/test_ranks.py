"""Several real processes give the result of one."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import loopback
import numpy as np
import psutil
import pytest
import tiny
import torch
from runs import BEFORE, column, stopped_after
from safetensors.torch import load_file

from stages.core.errors import UserError
from stages.core.pipeline import artifacts, checks
from stages.core.pipeline.sections import Runtime
from stages.core.quant import artifact

ENVIRONMENT = {"PYTHONPATH": str(tiny.ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
TUNED = Path("out/tuned/openvino")
RECIPES = {
    "adapters": {"finetune.frozen_share": 0.5},
    "full": {"finetune.trainable": "full", "finetune.frozen_share": 0.5, "lr": 2e-4},
    "float adapters": {"compress.mode": "none", "finetune.objective": "sft"},
    "float full": {
        "compress.mode": "none",
        "finetune.objective": "sft",
        "finetune.trainable": "full",
        "finetune.gradient_checkpointing": True,
        "lr": 5e-4,
    },
}


@pytest.fixture
def chats(project):
    """Token counts differ between ranks, and an epoch's last step leaves one rank with nothing."""
    tiny.write_jsonl("chats.jsonl", [{"messages": chat} for chat in tiny.conversations(40)])
    data = {"source": "chats.jsonl", "seqlen": 160, "samples": 13, "validation_samples": 3}
    project.set({f"data.{key}": value for key, value in data.items()})
    project.set({"finetune.batch_size": 6, "finetune.microbatch_size": 2})
    return project


def result():
    """The curves and the state, which are then removed as DVC would."""
    curves = column("loss", "loss") + column("loss", "grad_norm") + column("validation", "loss")
    state = {name: make() for name, make in artifact.read(TUNED).replacements().items()}
    folder = TUNED if state else Path("out/adapter")
    state = state or load_file(next(folder.glob("*.safetensors")))
    assert artifacts.read_manifest(folder)["epoch"] > 0
    shutil.rmtree(folder)
    return curves, state


def alone(project, values):
    project.set(values)
    project.run(*BEFORE, "finetune")
    return result()


def assert_same(found, expected):
    assert found[0] == pytest.approx(expected[0], rel=1e-3)
    assert found[1].keys() == expected[1].keys()
    for key, tensor in expected[1].items():
        assert (found[1][key] - tensor).float().norm() <= 2e-3 * tensor.float().norm(), key


def test_sharded_ranks_in_bf16_keep_their_norms_in_fp32(chats):
    values = {"runtime.dtype": "bf16", "finetune.frozen_share": 1, "finetune.sharding": "fsdp"}
    _, expected = alone(chats, values)
    assert loopback.run("finetune@openvino") is None
    norm = result()[1]["model.norm.weight"]
    assert norm == pytest.approx(expected["model.norm.weight"], abs=5e-3)
    assert not torch.equal(norm, norm.bfloat16().float())


@pytest.mark.parametrize("recipe", RECIPES)
def test_two_ranks_give_the_result_of_one(chats, recipe):
    expected = alone(chats, RECIPES[recipe])
    for sharding in ("ddp", "fsdp"):
        chats.set({"finetune.sharding": sharding})
        if recipe.startswith("float"):
            assert loopback.run("tune_float") is None
            chats.run("finetune")
        else:
            assert loopback.run("finetune@openvino") is None
        assert_same(result(), expected)
    assert list(Path("out/checkpoints").iterdir()) == []


@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_two_ranks_learn_the_adapter_of_one_and_round_it(chats, sharding):
    def unrounded():
        return column("loss", "loss")[:4], load_file("out/adapter/adapter_model.safetensors")

    recipe = {"finetune.objective": "sft", "finetune.frozen_share": 1 / 3, "lr": 5e-3}
    chats.set(recipe | {"finetune.checkpoint_seconds": 1e-9})
    chats.run(*BEFORE, "finetune")
    expected, validated = unrounded(), column("validation", "loss")
    state = result()[1]
    chats.set({"finetune.sharding": sharding})
    shutil.rmtree("out/adapter")
    assert loopback.run("tune_float", killed_before_step=4) == [-signal.SIGKILL] * 2
    assert loopback.run("tune_float", killed_before_step=2) is None
    chats.run("compress")
    assert loopback.run("finetune@openvino") is None
    assert_same(unrounded(), expected)
    # Float noise in the adapter gives other codes, which are as good.
    assert column("validation", "loss") == pytest.approx(validated, rel=5e-3)
    assert result()[1].keys() == state.keys() and list(Path("out/checkpoints").iterdir()) == []


def test_three_ranks_with_unequal_rows_select_by_similarity(chats):
    expected = alone(chats, RECIPES["adapters"] | {"finetune.select_by": "similarity"})
    chats.set({"finetune.sharding": "fsdp"})
    assert loopback.run("finetune@openvino", 3) is None
    assert_same(result(), expected)


@pytest.mark.parametrize(
    ("sharding", "recipe", "last"),
    [("fsdp", "adapters", 2), ("fsdp", "full", 4), ("ddp", "full", 2)],
)
def test_a_checkpoint_of_two_ranks_resumes_on_one(chats, steps, sharding, recipe, last):
    expected = alone(chats, RECIPES[recipe] | {"finetune.checkpoint_seconds": 1e-9})
    chats.set({"finetune.sharding": sharding})
    assert loopback.run("finetune@openvino", killed_before_step=last + 1) == [-signal.SIGKILL] * 2
    steps.taken = 0
    chats.run("finetune")
    assert steps.taken == 6 - last
    assert_same(result(), expected)


def test_a_checkpoint_of_one_rank_resumes_on_two(chats, steps):
    expected = alone(chats, RECIPES["adapters"] | {"finetune.checkpoint_seconds": 1e-9})
    stopped_after(chats, steps, 2)
    chats.set({"finetune.sharding": "fsdp"})
    assert loopback.run("finetune@openvino", killed_before_step=5) is None
    assert_same(result(), expected)


@pytest.mark.parametrize(("sharding", "size"), [("ddp", 2), ("fsdp", "auto")])
def test_the_teacher_is_split_or_spread_over_the_ranks(chats, sharding, size):
    def stored():
        states = np.concatenate([np.load(f"out/teacher/{p}.npy") for p in ("train", "validation")])
        return states, chats.read("out/teacher/head.safetensors")

    chats.set({"teacher.sharding": sharding, "teacher.batch_size": size})
    chats.run(*BEFORE[: BEFORE.index("teacher") + 1])
    states, head = stored()
    shutil.rmtree("out/teacher")
    assert loopback.run("teacher") is None
    np.testing.assert_allclose(stored()[0], states, rtol=2e-3, atol=1e-4)
    assert stored()[1] == head


def test_the_stage_starts_its_ranks_and_fails_if_one_dies(chats):
    chats.set({"finetune.epochs": 10_000})
    chats.run(*BEFORE)
    chats.set({"finetune.processes": 2})
    command = [sys.executable, "-m", "stages.finetune", "openvino"]
    with subprocess.Popen(command, env=os.environ | ENVIRONMENT, stderr=subprocess.PIPE) as stage:
        while stage.poll() is None and not list(Path("out/checkpoints").glob("*/progress.json")):
            time.sleep(0.1)
        ranks = [one for one in psutil.Process(stage.pid).children() if "RANK" in one.environ()]
        assert len(ranks) == 2
        next(one for one in ranks if one.environ()["RANK"] == "1").kill()
        message = stage.communicate(timeout=120)[1].decode()
    assert stage.returncode == 1 and not any(one.is_running() for one in ranks)
    assert "rank 1 was killed by SIGKILL" in message and "Traceback" not in message
    assert not (TUNED / "manifest.json").exists()


def test_two_torchrun_agents_finish_a_run(chats):
    expected = alone(chats, RECIPES["adapters"] | {"finetune.sharding": "fsdp"})
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{loopback.free_port()}"]
    command += ["--rdzv-id=test", "--local-addr=127.0.0.1", "-m", "stages.finetune", "openvino"]
    agents = [subprocess.Popen(command, env=os.environ | ENVIRONMENT) for _ in range(2)]
    assert [agent.wait(300) for agent in agents] == [0, 0]
    assert_same(result(), expected)


def test_a_batch_that_cannot_be_split_is_refused_with_the_nearest(project):
    project.set({"finetune.processes": 3})
    with pytest.raises(SystemExit, match=r"batch_size is 8, which 3 processes.*Set it to 6 or 9"):
        project.run("resolve")
    project.set({"finetune.processes": "auto"})
    project.run(*BEFORE)
    assert "Set it to 6 or 9" in loopback.run("finetune@openvino", 3)


def test_auto_is_one_process_for_each_gpu():
    counts = [checks.process_count("auto", Runtime(), gpus) for gpus in (0, 1, 4)]
    assert counts == [1, 1, 4] and checks.process_count("auto", Runtime(device="cpu"), 4) == 1
    with pytest.raises(UserError, match="of which there are 2"):
        checks.process_count(4, Runtime(), 2)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_two_gpus_give_the_result_of_one(chats, sharding):
    values = {"runtime.device": "cuda", "runtime.dtype": "fp32", "finetune.processes": 1}
    expected = alone(chats, RECIPES["float full"] | values)
    chats.set({"finetune.processes": 2, "finetune.sharding": sharding})
    chats.run("tune_float", "finetune")
    assert result()[0] == pytest.approx(expected[0], rel=2e-2)
