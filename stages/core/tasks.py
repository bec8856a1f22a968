"""Pairs the training and validation examples with the run's objective."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from stages.core import batches, examples, heads, paths, sharding, targets
from stages.core.distillation import Distillation
from stages.core.examples import Examples
from stages.core.learner import Learner
from stages.core.ranks import Ranks
from stages.core.supervision import Supervision

Objective = Callable[[PreTrainedModel, batches.Batch], tuple[Tensor, int]]  # summed loss, tokens


@dataclass(frozen=True)
class Task:
    """The trainer's `Work`, for an objective that is a mean over tokens."""

    examples: Examples
    objective: Objective

    def __len__(self) -> int:
        return len(self.examples)

    def losses(
        self, model: PreTrainedModel, indices: Sequence[int], size: int, ranks: Ranks
    ) -> Iterator[Tensor]:
        tokens = max(1, sum(int(self.examples[index].scored.sum()) for index in indices))
        return (loss / tokens for loss, _ in self._sums(model, indices, size, ranks))

    @torch.no_grad()
    def scores(self, model: PreTrainedModel, size: int, ranks: Ranks) -> dict[str, float]:
        total, tokens = torch.zeros((), device=model.device), 0
        for loss, count in self._sums(model, range(len(self)), size, ranks):
            total, tokens = total + loss, tokens + count
        return {"loss": float(ranks.total(total)) / int(ranks.total(torch.tensor(tokens)))}

    def _sums(
        self, model: PreTrainedModel, indices: Sequence[int], size: int, ranks: Ranks
    ) -> Iterator[tuple[Tensor, int]]:
        share = batches.dealt(self.examples, indices, size, model.device, ranks.index, ranks.count)
        for batch, counts in share:
            loss, count = sharding.run(model, self.objective, batch)
            yield loss * counts, count * counts


def of(
    learner: Learner, objective: str, temperature: float = 1.0, ce_weight: float = 0.0
) -> list[Task]:
    """For training, and for validation."""
    model, device = learner.model, learner.model.device
    parts = {part: examples.read(paths.TOKENS, part) for part in ("train", "validation")}
    with torch.no_grad():
        checked = sharding.run(model, heads.of_model, batches.collate(parts["train"], [0], device))
    changing = learner.ranks.sharded or model.get_output_embeddings().weight.requires_grad
    head = None if changing else checked
    if objective == "sft":
        return [Task(replace(one, predicting=True), Supervision(head)) for one in parts.values()]
    teacher_head = targets.read_head(paths.TEACHER, device)
    stored = {part: targets.read(paths.TEACHER, part, one) for part, one in parts.items()}
    return [
        Task(one, Distillation(head, teacher_head, stored[part], temperature, ce_weight))
        for part, one in parts.items()
    ]
