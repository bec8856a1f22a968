"""Gathers all that a run has found out about one format's export."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.core.evaluation import gates
from stages.core.formats.format import COMPRESS, Format
from stages.core.pipeline import artifacts, pins
from stages.core.pipeline.settings import Params
from stages.core.report import summary

_OF_SOME_FORMATS = {*COMPRESS.split(), "export.device"}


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
    judged: list[gates.Gate]

    @property
    def passed(self) -> bool:
        """Whether all its gates hold."""
        return all(gate.holds for gate in self.judged)


@dataclass(frozen=True)
class Shared:
    """What all entries of a run have in common."""

    base: pins.Pin
    teacher: str  # its name
    recipe: dict[str, Any]
    calibration: dict[str, Any]  # its manifest
    epoch_in_float: int  # that was kept before the rounding
    tokens: Path
    original: Path  # the original model's scores
    tuned_float: Path
    templates: Path

    def recipe_of(self, results: list[Result]) -> dict[str, Any]:
        """Returns the recipe of these entries, without the parameters that none of them reads."""
        entries = [result.entry for result in results]
        parts = (part for entry in entries for part in entry.parts.values())
        unread = _OF_SOME_FORMATS.difference(*(part.parameters.split() for part in parts))
        recipe = {name: value for name, value in self.recipe.items() if name not in unread}
        return recipe | {"export.formats": [entry.name for entry in entries]}


def read(
    p: Params, entry: Format, shared: Shared, export: Path, scores: Path, tuned: Path, lm_eval: Path
) -> Result:
    """Opens the entry's artifacts, and holds its scores against the gates."""
    scored, notes = artifacts.read_manifest(scores), artifacts.read_manifest(export)
    notes.pop("made_of", None)
    rounding, layers, speed = (scored.pop(key) for key in ("rounding", "layers", "speed"))
    curves, epoch = artifacts.curves_in(tuned), artifacts.read_manifest(tuned)["epoch"]
    metrics = scored.pop("metrics") | scored | {"kl_against": shared.teacher}
    metrics["tuning"] = summary.tuning(*curves, epoch or shared.epoch_in_float)
    tasks = artifacts.read_manifest(lm_eval)["metrics"]
    judged = gates.apply(p, entry, metrics)
    return Result(
        entry, export, scores, curves, metrics, notes, rounding, layers, speed, tasks, judged
    )


def verdict(results: list[Result]) -> dict[str, Any]:
    """Returns the verdict on these entries together, as `gates.described` gives it."""
    return gates.described(gates.together({result.entry.name: result.judged for result in results}))


def ladder(results: list[Result]) -> list[list[str]]:
    """Returns rows of text with the entries' scores side by side, if there are several."""
    formats = {result.entry.name: result.metrics for result in results}
    return summary.ladder(formats, [result.tasks for result in results]) if results[1:] else []
