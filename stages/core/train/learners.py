"""The learners that `finetune` can make of a checkpoint and its quantized model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from stages.core.base import artifacts, pins
from stages.core.distributed.ranks import Ranks
from stages.core.model import devices, loading, spilling, tuned_float
from stages.core.model.streaming import Replacements
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.settings import Compress
from stages.core.train.learner import Learner
from stages.core.train.settings import Finetune
from stages.core.train.student import Student
from stages.core.train.trainable import full_weights
from stages.core.train.trainable.scales import FrozenCodes

# Takes a mapped model and its tuned weights, and returns them with the run's rotations applied.
Rotate = Callable[[PreTrainedModel, torch.device, Replacements], Replacements]


@dataclass(frozen=True)
class Learners:
    """PEFT and NNCF take seconds to import, so each is imported by the method that needs it."""

    base: pins.Pin
    rotate: Rotate
    settings: Finetune
    compress: Compress
    seed: int
    where: devices.Placement
    ranks: Ranks

    def mapped(self, start: QuantizedModel | None = None) -> PreTrainedModel:
        """Returns the checkpoint on the host, with the float weights of `start`."""
        model = loading.load_mapped(pins.fetch(self.base))
        return start.applied_to(model) if start else model

    def in_float(self, start: QuantizedModel) -> Learner:
        """Returns a learner of all weights, or of PEFT's adapters. `start` has no codes."""
        if self.settings.trainable == "full":
            return full_weights.of_all(self.mapped(start), self.where, self.ranks)
        from stages.core.train.trainable import peft_lora

        model = loading.load_on_host(pins.fetch(self.base), self.where.dtype)
        loading.apply_weights(model, {n: w.to(model.dtype) for n, w in start.weights.items()})
        return peft_lora.learner(model, self.compress.lora_rank, self.seed, self.where, self.ranks)

    def save_float(self, folder: Path, tuned: dict[str, Tensor], **notes: Any) -> None:
        """Stores what `in_float` has learned. With no tensors, the folder is only a marker."""
        artifacts.clear(folder)
        if tuned and self.settings.trainable == "full":
            spilling.write(folder / tuned_float.WEIGHTS, tuned)
        elif tuned:
            from stages.core.train.trainable import peft_lora

            skeleton = loading.skeleton(loading.load_config(pins.fetch(self.base)))
            peft_lora.save(folder, skeleton, self.compress.lora_rank, tuned, self.base)
        artifacts.write_manifest(folder, enabled=bool(tuned), **notes)

    def through_quantizers(self, start: QuantizedModel, init: str) -> Learner:
        """Returns a student with NNCF's quantizers at the levels of `start`, which `init` made."""
        from stages.core.train.trainable import quantizers

        model, full = self.mapped(), self.settings.trainable == "full"
        rotated = self.rotate(model, self.where.device, {})
        sources = quantizers.sources(start.applied_to(model), start, init, rotated, full)
        tuned = quantizers.ThroughQuantizers(
            start, sources, self.compress.lora_rank, self.seed, full, self.where.device, self.ranks
        )
        on_the_fly = self.settings.gradient_checkpointing and not full
        return Student(model, start, tuned, self.where, self.ranks, on_the_fly)

    def frozen(self, start: QuantizedModel, learns: bool) -> Learner:
        """Returns a student with the codes of `start`. Unless it `learns`, it takes less memory."""
        model = self.mapped(start)
        tuned = FrozenCodes(model, start, self.where.device, self.ranks)
        on_the_fly = self.settings.gradient_checkpointing or not learns
        return Student(model, start, tuned, self.where, self.ranks, on_the_fly)
