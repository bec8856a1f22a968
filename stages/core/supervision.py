"""The `sft` objective: cross-entropy on the data's own next tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from stages.core import heads, losses, models
from stages.core.batches import Batch
from stages.core.heads import Head


@dataclass(frozen=True)
class Supervision:
    """For examples that are `predicting`, in which a token follows every scored position."""

    head: Head | None  # the student's, or None to take it from the model at each call

    def __call__(self, model: PreTrainedModel, batch: Batch) -> tuple[Tensor, int]:
        hidden, head = models.hidden_states(model, batch), self.head or heads.current(model)
        total = losses.summed(hidden, head, cross_entropy(batch), losses.chunk_size(head))
        return total, len(hidden)


def cross_entropy(batch: Batch) -> losses.ChunkLoss:
    """A position that no token follows adds nothing."""
    labels, known = batch.following.clamp(min=0)[:, None], (batch.following >= 0)[:, None]

    def loss(log_q: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        right = log_q.gather(1, labels[rows])
        slope = log_q.exp_().scatter_(1, labels[rows], torch.expm1(right))
        return -(right * known[rows]).sum(), slope.mul_(known[rows])

    return loss
