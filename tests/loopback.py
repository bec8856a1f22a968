"""Real ranks on loopback, forked from a server that has imported the libraries once."""

import multiprocessing
import os
import runpy
import signal
import socket
import sys
import tempfile
from pathlib import Path

from stages.core import errors
from stages.core.pipeline import failures

_CONTEXT = multiprocessing.get_context("forkserver")
_TRAINING = "tuning", "float_tuning", "session", "trainable.peft_lora", "trainable.quantizers"
_CONTEXT.set_forkserver_preload([f"stages.core.train.{name}" for name in _TRAINING])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run(stage, count=2, killed_before_step=None):
    """Runs a stage in the current folder, as torchrun would. Returns the first fault, if any."""
    with tempfile.TemporaryDirectory() as faults:
        shared = {
            errors.FAULTS: faults,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "GLOO_SOCKET_IFNAME": "lo",
            "WORLD_SIZE": str(count),
            "TORCHELASTIC_RUN_ID": "test",
        }
        ranks = [
            _CONTEXT.Process(
                target=_rank,
                args=(stage, Path.cwd(), shared | {"RANK": str(index)}, killed_before_step),
            )
            for index in range(count)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(180)
            rank.kill()
        codes = [rank.exitcode for rank in ranks]
        return failures.first_fault(Path(faults)) or (codes if codes != [0] * count else None)


def _rank(stage, folder, environment, killed_before_step):
    import torch

    from stages.core.train import loop

    os.chdir(folder)
    os.environ.update(environment, LOCAL_RANK=environment["RANK"])
    torch.set_num_threads(1)
    take_step, taken = loop.take_step, []

    def mortal(*args):
        taken.append(None)
        if len(taken) == killed_before_step:
            os.kill(os.getpid(), signal.SIGKILL)
        return take_step(*args)

    loop.take_step = mortal
    sys.argv = stage.split("@")
    runpy.run_module(f"stages.{sys.argv[0]}", run_name="__main__")
