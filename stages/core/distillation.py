"""The distillation objective: KL divergence from the teacher, without ever holding all logits."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from stages.core import models
from stages.core.batches import Batch
from stages.core.heads import Head
from stages.core.targets import Targets

# Logits in one chunk. A few arrays of this size exist at a time, whatever the batch.
_CHUNK_ELEMENTS = {"cpu": 2**24, "cuda": 2**26}


@dataclass(frozen=True)
class Distillation:
    head: Head  # the student's, which is frozen
    teacher_head: Head
    targets: Targets

    def __call__(self, model: PreTrainedModel, batch: Batch) -> tuple[Tensor, int]:
        hidden = models.hidden_states(model, batch)
        chunk = max(1, _CHUNK_ELEMENTS[hidden.device.type] // len(self.head.weight))
        loss = summed_kl(hidden, self.head, self.targets.of(batch), self.teacher_head, chunk)
        return loss, len(hidden)


def summed_kl(
    hidden: Tensor, head: Head, teacher_hidden: Tensor, teacher_head: Head, chunk: int
) -> Tensor:
    """KL(teacher ‖ student) summed over positions, `chunk` positions at a time, in fp32."""
    with models.tensor_cores():
        loss: Tensor = _ChunkedKL.apply(hidden, head, teacher_hidden, teacher_head, chunk)
    return loss


class _ChunkedKL(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so that none are kept or recomputed."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Head, teacher_hidden: Tensor, teacher_head: Head, chunk: int
    ) -> Tensor:
        learning = ctx.needs_input_grad[0]
        total = hidden.new_zeros((), dtype=torch.float32)
        gradients = []
        for ours, theirs in zip(hidden.split(chunk), teacher_hidden.split(chunk), strict=True):
            log_p = teacher_head(theirs).log_softmax(-1)
            p = log_p.exp()
            with torch.set_grad_enabled(learning):
                leaf = ours.detach().requires_grad_(learning)
                logits = head(leaf)
            log_q = logits.log_softmax(-1)
            total += log_p.sub_(log_q).mul_(p).sum()
            if learning:
                # The derivative of KL(p ‖ q) by the logits of q is q - p.
                gradients += torch.autograd.grad(logits, leaf, log_q.exp_().sub_(p))
            del log_p, p, logits, log_q
        if learning:
            ctx.save_for_backward(torch.cat(gradients))
        return total

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * outer[0], None, None, None, None
