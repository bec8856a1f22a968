"""What a run needs of the machine: optional packages, disk and processes. It needs no torch."""

import ctypes
import importlib.util
import json
import shutil
from contextlib import suppress
from pathlib import Path

from stages.core.errors import UserError
from stages.core.pipeline.sections import Processes, Runtime


def require_extra(module: str, key: str) -> None:
    """Refuses to go on without `module`. `key` is the parameter that asks for it."""
    if importlib.util.find_spec(module) is None:
        package = module.replace("_", "-")
        install = f"pip install -c requirements.txt {package}"
        if module == "lm_eval":  # It asks for an older chardet than it needs.
            install = "pip install lm-eval && pip install --upgrade chardet"
        raise UserError(
            f"{key} needs {package}, which is not installed. Run `{install}`, or do without {key}."
        )


def require_room_for_teacher(checkpoint: Path, positions: int, written: int = 0) -> None:
    """Refuses to go on if so many hidden states, less the bytes `written`, would not fit."""
    config = json.loads((checkpoint / "config.json").read_bytes())
    config = config.get("text_config") or config
    width = next((config[key] for key in ("hidden_size", "n_embd", "d_model") if key in config), 0)
    needed = 2 * width * (positions + config.get("vocab_size", 0))  # in fp16, with the head
    what, advice = "the teacher's hidden states", "lower data.samples or data.seqlen"
    require_room(Path("out"), needed - written, what, advice)


def require_room(folder: Path, needed: int, what: str, advice: str) -> None:
    """Refuses to go on unless the disk of `folder` has `needed` bytes free."""
    if needed > (room := free_disk(folder)):
        raise UserError(
            f"{what} need {size_text(needed)} in {folder}/, and the disk has {size_text(room)} "
            f"free. Free some space, as `dvc gc --workspace` does, or {advice}."
        )


def free_disk(folder: Path) -> int:
    """Returns the free bytes on the disk where `folder` is, or will be."""
    return shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents)))).free


def used_disk(folder: Path) -> int:
    """Returns the bytes that the files in `folder` take up."""
    total = 0
    for file in folder.rglob("*"):
        with suppress(FileNotFoundError):  # Another rank may be at work there.
            total += 512 * file.stat().st_blocks
    return total


def size_text(count: float) -> str:
    """Returns a number of bytes in MB or GB."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def process_count(wanted: Processes, runtime: Runtime, gpus: int) -> int:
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
