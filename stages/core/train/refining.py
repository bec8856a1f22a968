"""How much tuning pays, for a model that teaches itself after GPTQ.

That follows from the bits of its plan. At 4 bits a few steps gain about 1%, and finer weights have
nothing to gain. Coarser ones learn from the calibration text too. The teacher's states on that are
one entry's own, so that what the entries share does not depend on their list.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

import torch
from transformers import PreTrainedModel

from stages.core import paths
from stages.core.data import examples
from stages.core.data.examples import Examples
from stages.core.model import devices
from stages.core.model.ranks import Ranks
from stages.core.pipeline import artifacts, checks
from stages.core.pipeline.resuming import RunInputs
from stages.core.quant import planning, schemes
from stages.core.quant.artifact import QuantizedModel
from stages.core.train import checkpoints, teacher_pass
from stages.core.train.objectives import Data
from stages.core.train.settings import Finetune, Teacher

_COARSE, _FINE = 4.0, 6.0  # bits a weight
_RATE_FACTOR = 3.0  # just below `_COARSE`; from runs on validation text
_MOVE = 0.01  # More than a few steps change a scale by, as a share of it.


@dataclass(frozen=True)
class Effort:
    """What suits one plan."""

    bits: float
    has_fine_scales: bool  # The file would not round a few steps' changes away.

    @property
    def is_coarse(self) -> bool:
        """Whether it gains from more text than that of a few steps."""
        return self.bits < _COARSE

    @property
    def epochs(self) -> int:
        """What `auto` stands for."""
        if self.is_coarse:
            return math.ceil(_COARSE - self.bits)
        return int(self.bits < _FINE and self.has_fine_scales)

    @property
    def rate_factor(self) -> float:
        """The factor on both rates. The errors to mend double with each bit less."""
        return _RATE_FACTOR * 2 ** (_COARSE - self.bits) if self.is_coarse else 1.0

    def applied_to(self, settings: Finetune) -> Finetune:
        """Returns them with the epochs, and with the rate of the scales."""
        print(f"the blocks have {self.bits:.1f} bits a weight")
        if (epochs := settings.epochs) == "auto":
            print(f"finetune.epochs: auto is {(epochs := self.epochs)}")
        if self.is_coarse:
            print(f"lr and finetune.scale_lr count {self.rate_factor:.1f} times")
        scale_lr = settings.scale_lr * self.rate_factor
        return settings.model_copy(update={"epochs": epochs, "scale_lr": scale_lr})

    def text(
        self, train: Examples, folder: Path, settings: Finetune
    ) -> tuple[Examples | None, int]:
        """Returns any text to learn from in place of `train`, and how many sequences to skip.

        `folder` holds the calibration.
        """
        calibrated = artifacts.read_manifest(folder)["own_sequences"]
        if self.is_coarse and settings.skip_calibrated is not True:
            calibration = examples.read(folder, "calibration")
            if more := with_calibration(train, calibration, calibrated):
                print(f"tuning on the calibration text too: {len(more.tokens):,} tokens in all")
                return more, 0
        unseen = len(train) - calibrated
        if not settings.skip_calibrated or not calibrated or unseen < settings.batch_size:
            return None, 0
        print(f"tuning on the {unseen} of {len(train)} sequences that calibration did not see")
        return None, calibrated


def effort(model: PreTrainedModel, codes: QuantizedModel) -> Effort:
    """Goes by the weights' grids alone: scales cannot mend rounded activations."""
    grids, moved = codes.schemes(), torch.tensor(1 + _MOVE)
    return Effort(
        planning.bits_per_weight(grids, schemes.inventory_of(model)),
        any(grid.stored_scales(moved) != 1 for grid in set(grids.values())),
    )


def with_calibration(train: Examples, calibration: Examples, calibrated: int) -> Examples | None:
    """Returns both, unless `train` has as much text that calibration did not see.

    `calibration` opens with the first `calibrated` sequences of `train`.
    """
    if len(train.tokens) - train.offsets[calibrated] >= len(calibration.tokens):
        return None
    return examples.join(chain(calibration, islice(train, calibrated, None)))


@contextmanager
def taught(
    data: Data,
    checkpoint: Path,
    settings: Teacher,
    where: devices.Placement,
    ranks: Ranks,
    inputs: RunInputs,
) -> Iterator[Data]:
    """Yields `data` with a teacher's cache of its own, which lasts until the tuning succeeds."""
    with checkpoints.claim(paths.checkpoints(), inputs.fingerprint("teacher"), 0, ranks) as held:
        folder, parts = (
            held.folder / "teacher",
            {"train": data.train, "validation": data.validation},
        )
        if not ranks.broadcast((folder / artifacts.MANIFEST).exists()):
            positions = sum(int(part.scored.sum()) for part in parts.values())
            written = checks.used_disk(paths.checkpoints() / inputs.fingerprint())
            checks.require_room_for_teacher(checkpoint, positions, written)
            teacher_pass.run(checkpoint, {folder: parts}, settings, where, ranks, inputs)
            devices.free_memory()
            ranks.barrier()
        yield replace(data, teacher=folder)
        held.discard()
