"""The stages' order, and what tests that run the trainer share."""

import csv
from pathlib import Path

import pytest
import tiny
import yaml

from stages.core.errors import UserError

STAGES = list(yaml.safe_load((tiny.ROOT / "dvc.yaml").read_text())["stages"])
BEFORE = (  # what `finetune` needs
    *("resolve", "preflight", "prepare", "tokenize", "calibration", "teacher", "references"),
    *("tune_float", "rotate", "sensitivity", "compress"),
)


def column(curve, name, entry="openvino"):
    with Path(f"out/tuned/{entry}/{curve}.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file)]


def crash():
    raise UserError("crash")


def stopped_after(project, steps, count):
    steps.taken, steps.before = 0, {count + 1: crash}
    with pytest.raises(SystemExit, match="crash"):
        project.run("finetune")
    steps.taken = 0
