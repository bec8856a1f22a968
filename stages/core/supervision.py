"""The `sft` objective: cross-entropy on the data's own next tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from stages.core import losses, models
from stages.core.batches import Batch
from stages.core.heads import Head


@dataclass(frozen=True)
class Supervision:
    """For examples that are `predicting`, in which a token follows every scored position."""

    head: Head

    def __call__(self, model: PreTrainedModel, batch: Batch) -> tuple[Tensor, int]:
        hidden = models.hidden_states(model, batch)
        labels = batch.tokens.flatten()[batch.scored + 1, None]

        def cross_entropy(log_q: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            right = log_q.gather(1, labels[rows])
            return -right.sum(), log_q.exp_().scatter_(1, labels[rows], torch.expm1(right))

        total = losses.summed(hidden, self.head, cross_entropy, losses.chunk_size(self.head))
        return total, len(hidden)
