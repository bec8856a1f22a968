"""Prompts and their answers, in WhoWhatBench's CSV format."""

import csv
from dataclasses import dataclass
from pathlib import Path

from stages.core.data.readers import plain_text

FILE = "answers.wwb"  # A spreadsheet would open a .csv, and run an answer that begins with `=`.


@dataclass(frozen=True)
class Answers:
    """Prompts, and one answer to each."""

    prompts: list[str]
    answers: list[str]


def write(path: Path, table: Answers) -> None:
    """Stores the table as WhoWhatBench's ground truth."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["", "prompts", "answers", "language", "prompt_length_type"])
        for index, pair in enumerate(zip(table.prompts, table.answers, strict=True)):
            # A model can emit NUL, at which CSV readers stop.
            cells = [cell.replace("\0", "\ufffd") for cell in pair]
            writer.writerow([index, *cells, "en", "short"])


def read(path: Path) -> Answers:
    """Returns what `write` stored."""
    csv.field_size_limit(plain_text.MAX_ROW_CHARS)
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return Answers([row["prompts"] for row in rows], [row["answers"] for row in rows])
