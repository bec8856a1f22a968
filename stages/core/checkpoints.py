"""Keeps an unfinished training run on disk, so that it can go on after any interruption.

`progress.safetensors` names the files of the best states that it needs. Each file is written aside
and then renamed, and that one last, so the folder always holds one whole checkpoint or none.
"""

import fcntl
import json
import math
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from stages.core import artifacts
from stages.core.compressed import State
from stages.core.errors import UserError, first_line
from stages.core.history import Entry

_PROGRESS = "progress.safetensors"


@dataclass(frozen=True)
class Best:
    epoch: int  # 0 is the untuned state
    scores: dict[str, float]
    state: State
    step: int = 0


@dataclass
class Progress:
    """The rates and the order of the data follow from `step`."""

    step: int
    best: Best
    frozen_from: Best | None  # the state whose codes are frozen
    tensors: dict[str, Tensor]  # what is tuned, the optimizer's state and the random state
    history: list[Entry]


class Checkpoints:
    def __init__(self, folder: Path, seconds: float) -> None:
        self._folder = folder
        self._seconds = seconds or math.inf
        self._saved_at = time.monotonic()
        self._written: set[str] = set()

    def due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._seconds

    def save(self, progress: Progress) -> None:
        self._folder.mkdir(exist_ok=True)
        states = {"best": progress.best, "frozen_from": progress.frozen_from}
        notes: dict[str, Any] = {"step": progress.step, "history": progress.history}
        for role, best in states.items():
            if best is not None:
                notes[role] = name = f"best-{best.step}.safetensors"
                if name not in self._written:
                    tensors = _prefixed("quantizers", best.state.quantizers)
                    tensors |= _prefixed("weights", best.state.weights)
                    about = {"epoch": best.epoch, "scores": best.scores, "step": best.step}
                    self._write(name, tensors, about)
        self._write(_PROGRESS, progress.tensors, notes)
        self._written = {notes[role] for role in states if role in notes}
        for file in self._folder.iterdir():
            if file.name not in (_PROGRESS, *self._written):
                file.unlink()
        self._saved_at = time.monotonic()

    def load(self) -> Progress | None:
        if not (self._folder / _PROGRESS).exists():
            return None
        try:
            tensors, notes = self._read(_PROGRESS)
            names = {notes[role] for role in ("best", "frozen_from") if role in notes}
            states = {name: self._read_best(name) for name in names}
        except (FileNotFoundError, SafetensorError) as error:
            print(
                f"warning: the checkpoint in {self._folder} is truncated or damaged "
                f"({first_line(error)}), so training starts from its beginning"
            )
            return None
        self._written = names
        frozen_from = states.get(notes.get("frozen_from"))
        history = [Entry(*entry) for entry in notes["history"]]
        return Progress(notes["step"], states[notes["best"]], frozen_from, tensors, history)

    def discard(self) -> None:
        (self._folder / _PROGRESS).unlink(missing_ok=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _write(self, name: str, tensors: dict[str, Tensor], notes: dict[str, Any]) -> None:
        draft = self._folder / "draft"
        metadata = {"notes": json.dumps({"format": artifacts.FORMAT, **notes})}
        try:
            save_file(
                {k: v.detach().contiguous().cpu() for k, v in tensors.items()}, draft, metadata
            )
            _flush(draft)
            draft.replace(self._folder / name)
            _flush(self._folder)
        except (OSError, SafetensorError) as error:
            draft.unlink(missing_ok=True)
            raise UserError(
                f"cannot write a checkpoint in {self._folder} ({first_line(error)}). Free some "
                "disk space and run the same command: it goes on from the last checkpoint."
            ) from error

    def _read(self, name: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
        with safe_open(self._folder / name, "pt") as file:
            keys = file.keys()
            # Copies, since a mapped file would hold its disk space after it is replaced.
            tensors = {key: file.get_tensor(key).clone() for key in keys}
            return tensors, json.loads(file.metadata()["notes"])

    def _read_best(self, name: str) -> Best:
        tensors, notes = self._read(name)
        state = State(_under("quantizers", tensors), _under("weights", tensors))
        return Best(notes["epoch"], notes["scores"], state, notes["step"])


@contextmanager
def claimed(parent: Path, fingerprint: str, seconds: float) -> Iterator[Checkpoints]:
    """The checkpoints of the run with this fingerprint, for this process alone."""
    parent.mkdir(parents=True, exist_ok=True)
    lock = parent / f"{fingerprint}.lock"
    with lock.open("w") as held:  # The kernel frees the lock however the process ends.
        try:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.fstat(held.fileno()).st_nlink:  # Its last holder has just removed it.
                raise BlockingIOError
        except BlockingIOError:
            raise UserError(
                f"another process is training with the same parameters and data in {parent}. "
                "Wait for it to end, or stop it; the same command then carries on."
            ) from None
        if others := [one for one in parent.iterdir() if one.is_dir() and one.name != fingerprint]:
            print(f"{parent} holds {len(others)} other unfinished runs; delete those you gave up")
        try:
            yield Checkpoints(parent / fingerprint, seconds)
        finally:
            lock.unlink(missing_ok=True)


def _prefixed(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{key}": one for key, one in tensors.items()}


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    start = f"{prefix}/"
    return {key.removeprefix(start): one for key, one in tensors.items() if key.startswith(start)}


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
