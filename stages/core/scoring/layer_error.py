"""How far each block of a student is from the original's, in the residual stream."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from stages.core.model import blocks

Trace = list[tuple[Tensor, Tensor]]  # each block's input and output, [1, tokens, width]


def trace(model: PreTrainedModel, sequences: list[Tensor], turn: Tensor | None) -> list[Trace]:
    """`turn` is the rotation of the student's stream, if it has one."""
    traces = [_run(model, tokens) for tokens in sequences]
    return traces if turn is None else [[(a @ turn, b @ turn) for a, b in one] for one in traces]


def errors(
    model: PreTrainedModel, sequences: list[Tensor], expected: list[Trace]
) -> dict[str, list[float]]:
    """For each block, the length of a token's error over that of a reference, averaged.

    `own`: given the original's input, against what the block should add to it.
    `accumulated`: given the student's own input, against the whole stream.
    """
    shares: dict[str, list[list[Tensor]]] = {"own": [], "accumulated": []}
    for tokens, right in zip(sequences, expected, strict=True):
        fed, free = _run(model, tokens, right), _run(model, tokens)
        rows = list(zip(fed, free, right, strict=True))
        shares["own"].append([_share(own[1] - b, b - a) for own, _, (a, b) in rows])
        shares["accumulated"].append([_share(chained[1] - b, b) for _, chained, (_, b) in rows])
    return {
        kind: [round(float(torch.cat(block).mean()), 6) for block in zip(*found, strict=True)]
        for kind, found in shares.items()
    }


def _share(error: Tensor, reference: Tensor) -> Tensor:
    return torch.flatten(error.norm(dim=-1) / reference.norm(dim=-1).clamp(min=1e-12))


@torch.no_grad()
def _run(model: PreTrainedModel, tokens: Tensor, given: Trace | None = None) -> Trace:
    """With `given`, each block gets the input that it had there."""
    found: Trace = []

    def feed(stream: Tensor, _: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return stream, *inputs[1:]

    def keep(_: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        stream = output[0] if isinstance(output, tuple) else output
        found.append((inputs[0], stream))

    with ExitStack() as stack:
        for index, block in enumerate(blocks.find(model).values()):
            if given:
                stack.enter_context(block.register_forward_pre_hook(partial(feed, given[index][0])))
            stack.enter_context(block.register_forward_hook(keep))
        model.base_model(input_ids=tokens, use_cache=False)
    return found
