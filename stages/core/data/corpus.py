"""The corpus artifact: one JSON Lines file for each part.

A row from a source is `{"text"}`, with `ends` if a document ends there, or `{"messages"}`, perhaps
with `tools`. The float model writes `{"prose"}`, and the completion of `{"prompt", "completion"}`.
In a blend each row also has the number of its `source`.
"""

import heapq
import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from stages.core.base import artifacts

Row = dict[str, Any]
T = TypeVar("T")


def write(
    folder: Path,
    sources: list[dict[str, list[Row]]],
    shares: list[dict[str, int]],
    dropped: dict[str, int],
) -> None:
    """Stores each source's rows. `shares` has the sequences that its parts were sized for."""
    folder.mkdir(parents=True, exist_ok=True)
    for part in shares[0]:
        with (folder / f"{part}.jsonl").open("w", encoding="utf-8") as file:
            for number, parts in enumerate(sources):
                label = {"source": number} if len(sources) > 1 else {}
                file.writelines(json.dumps(row | label, default=str) + "\n" for row in parts[part])
    totals = {part: sum(share[part] for share in shares) for part in shares[0]}
    artifacts.write_manifest(folder, samples=totals, shares=shares, dropped=dropped)


def shares(folder: Path) -> list[dict[str, int]]:
    """Returns, for each source, the number of sequences that it gives to each part."""
    manifest = artifacts.read_manifest(folder)
    return list(manifest.get("shares", [manifest["samples"]]))


def read(folder: Path, part: str, source: int = 0) -> Iterator[Row]:
    """Yields the rows that one source gives to `part`."""
    with (folder / f"{part}.jsonl").open(encoding="utf-8") as file:
        yield from (row for row in map(json.loads, file) if row.get("source", 0) == source)


def blend(streams: list[tuple[Iterable[T], int]]) -> Iterator[T]:
    """Yields so many of each stream, so evenly that any beginning holds them in proportion."""

    def placed(stream: Iterable[T], count: int) -> Iterator[tuple[float, T]]:
        return (((i + 0.5) / count, one) for i, one in enumerate(islice(stream, count)))

    merged = heapq.merge(*(placed(*pair) for pair in streams), key=lambda pair: pair[0])
    return (one for _, one in merged)
