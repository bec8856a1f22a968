"""Keeps an unfinished training run on disk, so that it can go on after any interruption.

`progress.json` names the folders of tensors that make up the checkpoint. It is replaced in one
step, once they are whole, so there is always one whole checkpoint or none.
"""

import math
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from stages.core.errors import UserError, first_line
from stages.core.model.ranks import ALONE, Ranks
from stages.core.pipeline import artifacts, resuming
from stages.core.quant import artifact
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.grid import Grid
from stages.core.train import snapshots
from stages.core.train.history import Entry

_PROGRESS = "progress.json"


@dataclass(frozen=True)
class Best:
    """A validated state, and when it was reached."""

    epoch: int  # 0 is the untuned state
    scores: dict[str, float]
    state: QuantizedModel  # what tuning has changed
    step: int


@dataclass
class Progress:
    """All that a checkpoint holds. Rates, data order and random draws follow from `step`."""

    step: int
    best: Best
    tensors: dict[str, Tensor]  # what is tuned, and the optimizer's state
    history: list[Entry]
    memory: dict[str, list[Any]] = field(default_factory=dict)  # what was asked for, and chosen


class Checkpoints:
    """All ranks save and load together. They may be more or fewer than those that saved."""

    def __init__(self, folder: Path, seconds: float, ranks: Ranks = ALONE) -> None:
        self.folder = folder
        self._seconds = seconds or math.inf
        self._ranks = ranks
        self._saved_at = time.monotonic()
        self._kept: set[str] = set()  # the folders of the last checkpoint

    def within(self, name: str) -> "Checkpoints":
        """Returns checkpoints for another part of this run, which `discard` deletes too."""
        return Checkpoints(self.folder / name, self._seconds, self._ranks)

    def due(self) -> bool:
        """Whether the interval since the last save has passed."""
        return time.monotonic() - self._saved_at >= self._seconds

    def save(self, progress: Progress) -> None:
        """Replaces the checkpoint in one step."""
        best = progress.best
        about = {"epoch": best.epoch, "scores": best.scores, "step": best.step}
        notes = {
            "step": progress.step,
            "history": progress.history,
            "best": about,
            "memory": progress.memory,
            "quantized": list(best.state.tensors),
        }
        parts = {f"step-{progress.step}": progress.tensors, f"best-{best.step}": best.state.parts()}
        try:
            self._tidy()  # of what a killed run left half written
            for name in sorted(parts.keys() - self._kept):
                snapshots.write(self.folder / name, parts[name], self._ranks)
            if self._ranks.leads:
                artifacts.write_record(self.folder / "draft", **notes)
                artifacts.flush(self.folder / "draft")
                (self.folder / "draft").replace(self.folder / _PROGRESS)
                self._kept = set(parts)
                artifacts.flush(self.folder)
        except (OSError, SafetensorError) as error:
            self._remove_the_rest()
            raise UserError(
                f"cannot write a checkpoint in {self.folder} ({first_line(error)}). Free some "
                "disk space and run the same command: it goes on from the last checkpoint."
            ) from error
        self._kept = set(parts)
        self._tidy()
        self._saved_at = time.monotonic()

    def load(self, grids: Mapping[str, Grid[Any]]) -> Progress | None:
        """Returns the checkpoint of a model on these grids, or None if there is no sound one."""
        if not self._ranks.broadcast((self.folder / _PROGRESS).exists()):
            return None
        try:
            notes = artifacts.read_record(self.folder / _PROGRESS)
            folders = f"step-{notes['step']}", f"best-{notes['best']['step']}"
            tensors, parts = (snapshots.read(self.folder / name, self._ranks) for name in folders)
        except (UserError, OSError, SafetensorError):
            print(
                f"warning: the checkpoint in {self.folder} is truncated or damaged, "
                "so training starts from its beginning"
            )
            self._ranks.barrier()
            self.discard()
            return None
        self._kept = set(folders)
        schemes = {name: grids[name] for name in notes["quantized"]}
        best = Best(state=artifact.from_parts(parts, schemes), **notes["best"])
        history = [Entry(*row) for row in notes["history"]]
        return Progress(notes["step"], best, tensors, history, notes.get("memory", {}))

    def discard(self) -> None:
        """Deletes the checkpoint."""
        if self._ranks.leads:
            (self.folder / _PROGRESS).unlink(missing_ok=True)
            shutil.rmtree(self.folder, ignore_errors=True)

    def _tidy(self) -> None:
        self._remove_the_rest()
        self._ranks.barrier()

    def _remove_the_rest(self) -> None:
        for folder in self.folder.glob("*-*") if self._ranks.leads else ():
            if folder.name not in self._kept:
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def claim(
    parent: Path, fingerprint: str, seconds: float, ranks: Ranks = ALONE
) -> Iterator[Checkpoints]:
    """Yields the checkpoints of the run with this fingerprint, locked against other runs."""
    with resuming.lock(parent, fingerprint) if ranks.leads else nullcontext():
        yield Checkpoints(parent / ranks.broadcast(fingerprint), seconds, ranks)
