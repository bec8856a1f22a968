"""How many processes a stage gets, and whether a batch can be split among them."""

import ctypes

from stages.core.errors import UserError
from stages.core.pipeline.sections import Processes, Runtime


def count(wanted: Processes, runtime: Runtime, gpus: int) -> int:
    """Returns the number of processes to start, and refuses more than there are GPUs."""
    gpus = 0 if runtime.device == "cpu" else gpus
    if wanted == "auto":
        return max(1, gpus)
    if 0 < gpus < wanted:
        raise UserError(
            f"finetune.processes is {wanted}, and each needs a GPU of its own, of which there are "
            f"{gpus}. Set it to auto, or set runtime.device to cpu."
        )
    return wanted


def require_even_split(key: str, batch_size: int, processes: int) -> None:
    """Refuses a batch size that the processes cannot share equally."""
    if batch_size % processes:
        below = batch_size // processes * processes
        nearest = " or ".join(str(size) for size in (below, below + processes) if size)
        raise UserError(
            f"{key} is {batch_size}, which {processes} processes cannot split evenly. "
            f"Set it to {nearest}, or change finetune.processes."
        )


def visible_gpus() -> int:
    """Returns the driver's count of GPUs, for a stage that has no time to import torch."""
    try:
        driver, gpus = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(0)
    except OSError:
        return 0
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(gpus)) else gpus.value
