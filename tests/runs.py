"""The stages' order, and what tests that run the trainer share."""

import csv
from pathlib import Path

import pytest
import tiny
import yaml

from stages.core.errors import UserError

STAGES = list(yaml.safe_load((tiny.ROOT / "dvc.yaml").read_text())["stages"])
BEFORE = (
    *("resolve", "preflight", "corpus", "tokenize", "teacher", "rotate", "selection", "tune_float"),
    *("export_original", "calibration", "sensitivity", "sizes", "plan", "compress"),
)


def column(curve, name):
    with Path(f"metrics/{curve}.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file)]


def crash():
    raise UserError("crash")


def stopped_after(project, steps, count):
    steps.taken, steps.before = 0, {count + 1: crash}
    with pytest.raises(SystemExit, match="crash"):
        project.run("finetune")
    steps.taken = 0
