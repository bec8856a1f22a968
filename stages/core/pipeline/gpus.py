"""Shares a machine's GPUs among experiments that run at once, with a lock for each GPU."""

import os
import time
from contextlib import ExitStack

import torch
from filelock import Timeout

from stages.core import paths
from stages.core.model import devices
from stages.core.pipeline import resuming
from stages.core.pipeline.sections import Runtime

_POLL_SECONDS = 2
_held = ExitStack()  # until the process ends, or claims others


def placement(runtime: Runtime) -> devices.Placement:
    """Returns where to compute. If that is a GPU, the process first waits for one of its own."""
    where = devices.placement(runtime)
    if where.device.type == "cuda":
        torch.cuda.set_device(*claim(1))
    return where


def claim(count: int) -> list[int]:
    """Returns the numbers of so many GPUs, once no other stage of this checkout holds them."""
    folder, waited = paths.workspace() / ".dvc/tmp/gpus", False
    while True:
        _held.close()  # Holding some while waiting for more could block two stages for good.
        mine: list[int] = []
        for number in range(torch.cuda.device_count()):
            try:
                name = torch.cuda.get_device_properties(number).uuid
                _held.enter_context(resuming.file_lock(folder / f"{name}.lock"))
            except Timeout:
                continue
            if len(mine := [*mine, number]) == count:
                return mine
        _held.close()
        if not waited:
            print(f"waiting for {count} GPU{'s' * (count > 1)} that no other experiment is using")
        waited = True
        time.sleep(_POLL_SECONDS)


def visible(numbers: list[int]) -> str:
    """Returns the `CUDA_VISIBLE_DEVICES` under which a new process sees only these GPUs."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return ",".join(listed.split(",")[number] if listed else str(number) for number in numbers)
