"""Examples as padded tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stages.core.data.examples import Examples


@dataclass(frozen=True)
class Batch:
    """Padding is on the right, where causal attention never looks, so it needs no mask."""

    indices: Sequence[int]  # of the examples
    tokens: Tensor  # [examples, longest]
    scored: Tensor  # [positions], indices into the flattened tokens
    following: Tensor  # [positions], the token after each, or -1 at the end of its example
    shared: int = 0  # The examples are known to begin with so many tokens in common.


def collate(examples: Examples, indices: Sequence[int], device: torch.device) -> Batch:
    """Returns these examples as one batch on `device`."""
    chosen = [examples[index] for index in indices]
    shape = len(chosen), max(len(example.tokens) for example in chosen)
    tokens, scored = np.zeros(shape, np.int64), np.zeros(shape, bool)
    following = np.full(shape, -1, np.int64)
    for row, example in enumerate(chosen):
        tokens[row, : len(example.tokens)] = example.tokens
        scored[row, : len(example.tokens)] = example.scored
        following[row, : len(example.tokens) - 1] = example.tokens[1:]
    move = partial(to_device, device=device)
    return Batch(indices, move(tokens), move(np.flatnonzero(scored)), move(following[scored]))


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Returns `array` as a tensor. A copy to a GPU is pinned, so the host does not wait for it."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def in_order(
    examples: Examples, indices: Sequence[int], size: int, device: torch.device
) -> Iterator[Batch]:
    """Yields batches of `size`, then one of the remainder."""
    for start in range(0, len(indices), size):
        yield collate(examples, indices[start : start + size], device)


def by_tokens(examples: Examples, tokens: int, device: torch.device) -> Iterator[Batch]:
    """Yields all examples longest first, in batches of at most so many tokens, padding and all."""
    waiting = _longest_first(examples, range(len(examples)))
    while waiting:
        size = max(1, tokens // len(examples[waiting[0]].tokens))
        yield collate(examples, waiting[:size], device)
        del waiting[:size]


def for_rank(
    examples: Examples,
    indices: Sequence[int],
    size: int,
    device: torch.device,
    rank: int,
    ranks: int,
) -> Iterator[tuple[Batch, bool]]:
    """Yields one rank's share of the examples, longest first, and whether each batch counts.

    Ranks wait for each other in every pass, so one that has run out gets a batch that does not.
    """
    ordered = _longest_first(examples, indices)
    for start in range(0, len(ordered[::ranks]), size):
        share = ordered[rank::ranks][start : start + size]
        batch = collate(examples, share or ordered[-1:], device)
        yield replace(batch, shared=_shared(examples, batch.indices)), bool(share)


def _shared(examples: Examples, indices: Sequence[int]) -> int:
    """Returns the length of their common prefix."""
    shortest = min(len(examples[index].tokens) for index in indices)
    starts = np.stack([examples[index].tokens[:shortest] for index in indices])
    return int((starts == starts[0]).all(0).cumprod().sum())


def _longest_first(examples: Examples, indices: Sequence[int]) -> list[int]:
    return sorted(indices, key=lambda index: -len(examples[index].tokens))
