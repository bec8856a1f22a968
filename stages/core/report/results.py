"""Gathers all that a run has found out about one format's export."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.core.formats.format import Format
from stages.core.pipeline import artifacts, curve_files
from stages.core.report import summary


@dataclass(frozen=True)
class Result:
    """One entry of `export.formats`."""

    entry: Format
    export: Path
    scores: Path  # the folder with its details and replies
    curves: tuple[Path, Path]
    metrics: dict[str, Any]  # as metrics/eval.json has them
    notes: dict[str, Any]  # its writer's
    rounding: dict[str, Any]  # the plan, and each weight's grid
    layers: dict[str, Any]  # their errors, before and after tuning
    speed: dict[str, Any]
    tasks: dict[str, Any]  # of lm-evaluation-harness


@dataclass(frozen=True)
class Shared:
    """What all entries of a run have in common."""

    recipe: dict[str, Any]
    calibration: dict[str, Any]  # its manifest
    tokens: Path
    original: Path  # the original model's scores
    tuned_float: Path


def read(
    entry: Format,
    export: Path,
    scores: Path,
    tuned: Path,
    lm_eval: Path,
    epoch_in_float: int,
    teacher: str,
) -> Result:
    """Opens the entry's artifacts. `epoch_in_float` was kept before the rounding."""
    scored, notes = artifacts.read_manifest(scores), artifacts.read_manifest(export)
    notes.pop("made_of", None)
    rounding, layers, speed = (scored.pop(key) for key in ("rounding", "layers", "speed"))
    curves, epoch = curve_files.within(tuned), artifacts.read_manifest(tuned)["epoch"]
    metrics = scored.pop("metrics") | scored | {"kl_against": teacher}
    metrics["tuning"] = summary.tuning(*curves, epoch or epoch_in_float)
    tasks = artifacts.read_manifest(lm_eval)["metrics"]
    return Result(entry, export, scores, curves, metrics, notes, rounding, layers, speed, tasks)
