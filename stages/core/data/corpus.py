"""The corpus artifact: one JSON Lines file for each part.

A row from a source is `{"text"}`, with `ends` if a document ends there, or `{"messages"}`, perhaps
with `tools`. The float model writes `{"prose"}`, and the completion of `{"prompt", "completion"}`.
Each has its tokens, as `sequences.tokenized` gives them, and in a blend the number of its `source`.
"""

import heapq
import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from stages.core.pipeline import artifacts

Row = dict[str, Any]
T = TypeVar("T")


def write(
    folder: Path,
    sources: list[dict[str, list[Row]]],
    shares: list[dict[str, int]],
    dropped: dict[str, int],
    window: int,
) -> None:
    """Stores each source's rows. `shares` has the sequences that it gives to each part."""
    folder.mkdir(parents=True, exist_ok=True)
    for part in shares[0]:
        with (folder / f"{part}.jsonl").open("w", encoding="utf-8") as file:
            for number, parts in enumerate(sources):
                label = {"source": number} if len(sources) > 1 else {}
                for row in parts[part]:
                    print(json.dumps(row | label, default=_plain), file=file)
    artifacts.write_manifest(folder, shares=shares, dropped=dropped, window=window)


def _plain(value: Any) -> Any:
    return value.astype(int).tolist() if isinstance(value, np.ndarray) else str(value)


def read(folder: Path, part: str, source: int = 0) -> Iterator[Row]:
    """Yields the rows that one source gives to `part`."""
    with (folder / f"{part}.jsonl").open(encoding="utf-8") as file:
        yield from (row for row in map(json.loads, file) if row.get("source", 0) == source)


def blend(streams: list[tuple[Iterable[T], int]]) -> Iterator[T]:
    """Yields so many of each stream, so evenly that any beginning holds them in proportion."""

    def placed(stream: Iterable[T], count: int) -> Iterator[tuple[float, T]]:
        return (((i + 0.5) / count, item) for i, item in enumerate(islice(stream, count)))

    merged = heapq.merge(*(placed(*pair) for pair in streams), key=lambda pair: pair[0])
    return (item for _, item in merged)
