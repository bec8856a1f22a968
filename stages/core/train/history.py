"""Records the course of a training run: CSV files for DVC, and events for dashboards."""

import csv
import os
import time
from pathlib import Path
from typing import NamedTuple

from torch.utils.tensorboard import SummaryWriter

from stages.core import paths
from stages.core.pipeline import artifacts
from stages.core.train import wandb_logging


class Entry(NamedTuple):
    """One row of the `train` or the `validation` curve."""

    curve: str
    step: int
    epoch: int
    values: dict[str, float]


class History:
    """Each row is on disk as soon as it is recorded, if this rank is `writing`."""

    def __init__(
        self,
        loss_file: Path,
        validation_file: Path,
        writing: bool = True,
        suffix: str = "",
        run: wandb_logging.Run | None = None,
    ) -> None:
        self._files = {"train": loss_file, "validation": validation_file}
        self._started: set[str] = set()
        self.entries: list[Entry] = []
        self.labels: dict[str, float] = {}  # further columns of the validation rows from now on
        self._board, self._run = None, run
        if not writing:
            return
        for file in self._files.values():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(artifacts.EMPTY_CURVE)
        # Events live outside DVC's outputs, so that runs and experiments add up side by side.
        name = (os.environ.get("DVC_EXP_NAME") or "workspace") + suffix
        folder = paths.workspace() / "logs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{name}"
        self._board = SummaryWriter(str(folder), flush_secs=10)

    def record(self, curve: str, step: int, epoch: int, values: dict[str, float]) -> None:
        """Adds a row to a curve, in its CSV file and in the dashboards."""
        if curve == "validation":
            values = values | {k: label for k, label in self.labels.items() if k not in values}
        self.entries.append(Entry(curve, step, epoch, values))
        if self._board is None:
            return
        first = curve not in self._started
        self._started.add(curve)
        with self._files[curve].open("w" if first else "a", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            if first:
                writer.writerow(["step", *values, "epoch"])
            writer.writerow([step, *(f"{value:.7g}" for value in values.values()), epoch])
        for key, value in values.items():
            self._board.add_scalar(f"{curve}/{key}", value, step)
        if self._run:
            wandb_logging.log(self._run, curve, step, values | {"epoch": epoch})

    def replay(self, loss_file: Path, validation_file: Path) -> None:
        """Records the curves of an earlier stage, from which this one goes on."""
        for curve, file in {"train": loss_file, "validation": validation_file}.items():
            for row in artifacts.read_curve(file):
                self.record(curve, int(row.pop("step")), int(row.pop("epoch")), row)

    def outcome(self, kept_epoch: int) -> str:
        """Returns a line on how long the run was, and which state it has kept."""
        steps = [entry for entry in self.entries if entry.curve == "train"]
        kept = (
            f"the state after epoch {kept_epoch}" if kept_epoch else "the state that it began with"
        )
        return (
            f"took {len(steps)} steps in {steps[-1].epoch if steps else 0} epochs, and kept {kept}"
        )

    def close(self) -> None:
        """Flushes and closes the event file."""
        if self._board is not None:
            self._board.close()
