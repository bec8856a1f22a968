"""The corpus artifact: one JSON Lines file for each part.

A row is `{"text"}` from the source. The float model writes `{"prose"}`, and the completion of
`{"prompt", "completion"}`.
"""

import json
from collections.abc import Iterator
from pathlib import Path

from stages.core import artifacts

Row = dict[str, str]


def write(folder: Path, parts: dict[str, list[Row]], samples: dict[str, int]) -> None:
    """`samples` is the number of sequences that each part was sized for."""
    folder.mkdir(parents=True, exist_ok=True)
    for part, rows in parts.items():
        with (folder / f"{part}.jsonl").open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    artifacts.write_manifest(folder, samples=samples)


def samples(folder: Path) -> dict[str, int]:
    return dict(artifacts.read_manifest(folder)["samples"])


def read(folder: Path, part: str) -> Iterator[Row]:
    with (folder / f"{part}.jsonl").open(encoding="utf-8") as file:
        yield from map(json.loads, file)
