"""Keeps an unfinished training run on disk, so that it can go on after any interruption.

`progress.json` names the folders of tensors that make up the checkpoint. It is replaced in one
step, once they are whole, so there is always one whole checkpoint or none.
"""

import math
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from stages.core.base import artifacts, resuming
from stages.core.distributed.ranks import ALONE, Ranks
from stages.core.errors import UserError, first_line
from stages.core.quant.fq_state import State
from stages.core.train import snapshots
from stages.core.train.history import Entry

_PROGRESS = "progress.json"
_ROLES = ("best", "frozen_from")


@dataclass(frozen=True)
class Best:
    """A validated state, and when it was reached."""

    epoch: int  # 0 is the untuned state
    scores: dict[str, float]
    state: State
    step: int = 0


@dataclass
class Progress:
    """All that a checkpoint holds. Rates, data order and random draws follow from `step`."""

    step: int
    best: Best
    frozen_from: Best | None  # the state whose codes are frozen
    tensors: dict[str, Tensor]  # what is tuned, and the optimizer's state
    history: list[Entry]


class Checkpoints:
    """All ranks save and load together. They may be more or fewer than those that saved."""

    def __init__(self, folder: Path, seconds: float, ranks: Ranks = ALONE) -> None:
        self._folder = folder
        self._seconds = seconds or math.inf
        self._ranks = ranks
        self._saved_at = time.monotonic()
        self._kept: set[str] = set()  # the folders of the last checkpoint

    def subfolder(self, name: str) -> Path:
        """Returns a place for other unfinished work of this run, which `discard` deletes too."""
        return self._folder / name

    def within(self, folder: Path) -> "Checkpoints":
        """Returns checkpoints of their own in `folder`, for a run that trains twice."""
        return Checkpoints(folder, self._seconds, self._ranks)

    def exist(self) -> bool:
        """Whether there is a checkpoint to load."""
        return self._ranks.broadcast((self._folder / _PROGRESS).exists())

    def due(self) -> bool:
        """Whether the interval since the last save has passed."""
        return time.monotonic() - self._saved_at >= self._seconds

    def save(self, progress: Progress) -> None:
        """Replaces the checkpoint in one step."""
        notes: dict[str, Any] = {"step": progress.step, "history": progress.history}
        parts = {f"step-{progress.step}": progress.tensors}
        for role in _ROLES:
            if (best := getattr(progress, role)) is not None:
                notes[role] = {"epoch": best.epoch, "scores": best.scores, "step": best.step}
                tensors = _prefixed("quantizers", best.state.quantizers)
                parts[f"best-{best.step}"] = tensors | _prefixed("weights", best.state.weights)
        try:
            self._tidy()  # of what a killed run left half written
            for name in sorted(parts.keys() - self._kept):
                snapshots.write(self._folder / name, parts[name], self._ranks)
            if self._ranks.leads:
                artifacts.write_record(self._folder / "draft", **notes)
                artifacts.flush(self._folder / "draft")
                (self._folder / "draft").replace(self._folder / _PROGRESS)
                self._kept = set(parts)
                artifacts.flush(self._folder)
        except (OSError, SafetensorError) as error:
            self._remove_the_rest()
            raise UserError(
                f"cannot write a checkpoint in {self._folder} ({first_line(error)}). Free some "
                "disk space and run the same command: it goes on from the last checkpoint."
            ) from error
        self._kept = set(parts)
        self._tidy()
        self._saved_at = time.monotonic()

    def load(self) -> Progress | None:
        """Returns the checkpoint, or None if there is none or it is damaged."""
        if not self.exist():
            return None
        try:
            notes = artifacts.read_record(self._folder / _PROGRESS)
            tensors = snapshots.read(self._folder / f"step-{notes['step']}", self._ranks)
            about = {notes[role]["step"]: notes[role] for role in _ROLES if role in notes}
            states = {step: self._read_best(**fields) for step, fields in about.items()}
        except (UserError, OSError, SafetensorError):
            print(
                f"warning: the checkpoint in {self._folder} is truncated or damaged, "
                "so training starts from its beginning"
            )
            self._ranks.barrier()
            self.discard()
            return None
        self._kept = {f"step-{notes['step']}", *(f"best-{step}" for step in states)}
        best, frozen_from = (states[notes[r]["step"]] if r in notes else None for r in _ROLES)
        assert best is not None
        history = [Entry(*entry) for entry in notes["history"]]
        return Progress(notes["step"], best, frozen_from, tensors, history)

    def discard(self) -> None:
        """Deletes the checkpoint."""
        if self._ranks.leads:
            (self._folder / _PROGRESS).unlink(missing_ok=True)
            shutil.rmtree(self._folder, ignore_errors=True)

    def _tidy(self) -> None:
        self._remove_the_rest()
        self._ranks.barrier()

    def _remove_the_rest(self) -> None:
        for folder in self._folder.glob("*-*") if self._ranks.leads else ():
            if folder.name not in self._kept:
                shutil.rmtree(folder, ignore_errors=True)

    def _read_best(self, epoch: int, scores: dict[str, float], step: int) -> Best:
        tensors = snapshots.read(self._folder / f"best-{step}", self._ranks)
        state = State(_under("quantizers", tensors), _under("weights", tensors))
        return Best(epoch, scores, state, step)


@contextmanager
def claim(
    parent: Path, fingerprint: str, seconds: float, ranks: Ranks = ALONE
) -> Iterator[Checkpoints]:
    """Yields the checkpoints of the run with this fingerprint, locked against other runs."""
    with resuming.lock(parent, fingerprint) if ranks.leads else nullcontext():
        yield Checkpoints(parent / ranks.broadcast(fingerprint), seconds, ranks)


def _prefixed(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{key}": one for key, one in tensors.items()}


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    start = f"{prefix}/"
    return {key.removeprefix(start): one for key, one in tensors.items() if key.startswith(start)}
