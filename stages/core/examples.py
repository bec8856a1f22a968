"""Tokenized examples of any length, as memory-mapped arrays."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stages.core import artifacts

_ARRAYS = ("tokens", "scored", "offsets")


@dataclass(frozen=True)
class Example:
    tokens: NDArray[np.int32]
    scored: NDArray[np.bool_]  # True where the prediction made at this position counts


@dataclass(frozen=True)
class Examples:
    tokens: NDArray[np.int32]  # all examples, end to end
    scored: NDArray[np.bool_]
    offsets: NDArray[np.int64]  # example i is [offsets[i], offsets[i + 1])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Example:
        span = slice(self.offsets[index], self.offsets[index + 1])
        return Example(self.tokens[span], self.scored[span])

    def scored_offsets(self) -> NDArray[np.int64]:
        """Like `offsets`, for an array with one row per scored position."""
        counts = [np.count_nonzero(self[index].scored) for index in range(len(self))]
        return np.cumsum([0, *counts])


def join(examples: Iterable[Example]) -> Examples:
    listed = list(examples)
    return Examples(
        np.concatenate([example.tokens for example in listed]),
        np.concatenate([example.scored for example in listed]),
        np.cumsum([0, *(len(example.tokens) for example in listed)]),
    )


def write(folder: Path, parts: dict[str, Examples]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for part, examples in parts.items():
        for array in _ARRAYS:
            np.save(folder / f"{part}.{array}.npy", getattr(examples, array))
    counts = {
        part: {"examples": len(e), "tokens": len(e.tokens), "scored": int(e.scored.sum())}
        for part, e in parts.items()
    }
    artifacts.write_manifest(folder, parts=counts)


def read(folder: Path, part: str) -> Examples:
    artifacts.read_manifest(folder)
    return Examples(*(np.load(folder / f"{part}.{array}.npy", mmap_mode="r") for array in _ARRAYS))
