"""Losses on logits that are made a chunk at a time, so that a batch's never exist at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stages.core import models
from stages.core.heads import Head

# The log-probabilities of some positions, and which they are, to the summed loss and its gradient
# by the logits. It may overwrite its argument.
ChunkLoss = Callable[[Tensor, slice], tuple[Tensor, Tensor]]
# Logits in one chunk. A few arrays of this size exist at a time, whatever the batch.
_CHUNK_ELEMENTS = {"cpu": 2**24, "cuda": 2**26}


def chunk_size(head: Head) -> int:
    return max(1, _CHUNK_ELEMENTS[head.weight.device.type] // len(head.weight))


def summed(hidden: Tensor, head: Head, loss: ChunkLoss, chunk: int) -> Tensor:
    """`chunk` positions at a time, in fp32."""
    with models.tensor_cores():
        total: Tensor = _Chunked.apply(hidden, head, loss, chunk)
    return total


class _Chunked(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so that none are kept or recomputed."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Head, loss: ChunkLoss, chunk: int) -> Tensor:
        learning = ctx.needs_input_grad[0]
        total = hidden.new_zeros((), dtype=torch.float32)
        gradient = torch.empty_like(hidden)
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            with torch.set_grad_enabled(learning):
                leaf = hidden[rows].detach().requires_grad_(learning)
                logits = head(leaf)
            value, slope = loss(logits.log_softmax(-1), rows)
            total += value
            if learning:
                gradient[rows] = torch.autograd.grad(logits, leaf, slope)[0]
            del logits, slope
        ctx.save_for_backward(gradient)
        return total

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * outer[0], None, None, None
