"""Losses on logits that are made a chunk at a time, so that a batch's never exist at once."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stages.core.model import devices
from stages.core.model.heads import Head

# The log-probabilities of some positions, and which they are, to the summed loss and its gradient
# by the logits. It may overwrite its argument.
ChunkLoss = Callable[[Tensor, slice], tuple[Tensor, Tensor]]
# Logits in one chunk. A few arrays of this size exist at a time, whatever the batch.
CHUNK_ELEMENTS = {"cpu": 2**24, "cuda": 2**26}


def chunk_size(head: Head) -> int:
    """Returns how many positions' logits to make at a time."""
    return max(1, CHUNK_ELEMENTS[head.weight.device.type] // len(head.weight))


def summed(hidden: Tensor, head: Head, loss: ChunkLoss, chunk: int) -> Tensor:
    """Returns the loss summed over `hidden`, [positions, width], `chunk` positions at a time."""
    with devices.tensor_cores():
        total: Tensor = _Chunked.apply(
            hidden, head.weight, head.bias, head, loss, chunk, torch.is_grad_enabled()
        )
    return total


class _Chunked(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so that none are kept or recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        loss: ChunkLoss,
        chunk: int,
        learning: bool,
    ) -> Tensor:
        wanted = [learning and needed for needed in ctx.needs_input_grad[:3]]
        head = replace(
            head,
            weight=weight.detach().requires_grad_(wanted[1]),
            bias=None if bias is None else bias.detach().requires_grad_(wanted[2]),
        )
        total = hidden.new_zeros((), dtype=torch.float32)
        gradient = torch.empty_like(hidden) if wanted[0] else None
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            with torch.set_grad_enabled(any(wanted)):
                leaf = hidden[rows].detach().requires_grad_(wanted[0])
                logits = head(leaf)
            value, slope = loss(logits.log_softmax(-1), rows)
            total += value
            if any(wanted):
                logits.backward(slope)  # The head's gradients add up over the chunks.
            if gradient is not None and leaf.grad is not None:
                gradient[rows] = leaf.grad
            del logits, slope
        ctx.gradients = gradient, head.weight.grad, None if head.bias is None else head.bias.grad
        return total

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(part if part is None else part.mul_(outer[0]) for part in gradients), *[None] * 4
