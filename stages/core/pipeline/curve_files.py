"""Reads the CSV files in which training records its curves."""

import csv
from pathlib import Path

EMPTY = "step,loss\n"  # a curve with no step


def within(folder: Path) -> tuple[Path, Path]:
    """Returns the files of the training and the validation curve, for an artifact that has them."""
    return folder / "loss.csv", folder / "validation.csv"


def read(file: Path) -> list[dict[str, float]]:
    """Returns each row's numbers by their columns' names."""
    with file.open(encoding="utf-8", newline="") as rows:
        return [{key: float(cell) for key, cell in row.items()} for row in csv.DictReader(rows)]
