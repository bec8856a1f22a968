"""Tokenized examples of any length, as memory-mapped arrays."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from stages.core.pipeline import artifacts

_ARRAYS = ("tokens", "scored", "offsets")


@dataclass(frozen=True)
class Example:
    """One sequence. Both arrays are [length]."""

    tokens: NDArray[np.int32]
    scored: NDArray[np.bool_]  # True where the prediction made at this position counts


@dataclass(frozen=True)
class Examples:
    """Many sequences in flat arrays, which may be maps of files."""

    tokens: NDArray[np.int32]  # all examples, end to end
    scored: NDArray[np.bool_]
    offsets: NDArray[np.int64]  # example i is [offsets[i], offsets[i + 1])
    predicting: bool = False  # leaves out an example's last position, which no token follows

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Example:
        span = slice(self.offsets[index], self.offsets[index + 1])
        scored = self.scored[span]
        return Example(
            self.tokens[span], np.append(scored[:-1], False) if self.predicting else scored
        )

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def scored_offsets(self) -> NDArray[np.int64]:
        """Returns the like of `offsets` for an array with one row per scored position."""
        counts = [np.count_nonzero(self[index].scored) for index in range(len(self))]
        return np.cumsum([0, *counts])


def join(examples: Iterable[Example]) -> Examples:
    """Returns the examples as flat arrays in memory."""
    listed = list(examples)
    return Examples(
        np.concatenate([example.tokens for example in listed]),
        np.concatenate([example.scored for example in listed]),
        np.cumsum([0, *(len(example.tokens) for example in listed)]),
    )


def write(folder: Path, parts: Mapping[str, Iterable[Example]]) -> dict[str, dict[str, int]]:
    """Stores the parts one example at a time, and returns each part's counts."""
    folder.mkdir(parents=True, exist_ok=True)
    counts = {}
    for part, examples in parts.items():
        offsets, scored = [0], 0
        with (
            (folder / f"{part}.tokens.npy").open("wb") as token_file,
            (folder / f"{part}.scored.npy").open("wb") as scored_file,
        ):
            files = {token_file: "<i4", scored_file: "|b1"}
            for file, dtype in files.items():
                write_header(file, dtype, (0,))
            for example in examples:
                token_file.write(example.tokens.astype("<i4").tobytes())
                scored_file.write(example.scored.tobytes())
                offsets.append(offsets[-1] + len(example.tokens))
                scored += int(example.scored.sum())
            for file, dtype in files.items():
                write_header(file, dtype, (offsets[-1],))
        np.save(folder / f"{part}.offsets.npy", np.array(offsets, np.int64))
        counts[part] = {"examples": len(offsets) - 1, "tokens": offsets[-1], "scored": scored}
    artifacts.write_manifest(folder, parts=counts)
    return counts


def write_header(file: IO[bytes], dtype: str, shape: tuple[int, ...]) -> None:
    """Writes an .npy header. NumPy pads it, so that the first axis can be rewritten in place."""
    file.seek(0)
    np.lib.format.write_array_header_1_0(
        file, {"descr": dtype, "fortran_order": False, "shape": shape}
    )


def read(folder: Path, part: str) -> Examples:
    """Returns a part as maps of its files."""
    artifacts.read_manifest(folder)
    return Examples(*(np.load(folder / f"{part}.{array}.npy", mmap_mode="r") for array in _ARRAYS))
