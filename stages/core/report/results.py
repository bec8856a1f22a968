"""Gathers all that a run has found out about one format's export."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.core import paths
from stages.core.evaluation import gates, grading
from stages.core.formats.format import COMPRESS, Format
from stages.core.pipeline import artifacts, pins
from stages.core.pipeline.run_kind import Run
from stages.core.pipeline.settings import Params
from stages.core.report import diagnosis, summary, task_results

_OF_SOME_FORMATS = {*COMPRESS.split(), "export.device"}
# Metrics that are the same for every entry, and those that tuning cannot change.
_OF_THE_RUN = {
    "original",
    "float",
    "float_gain",
    "kl_against",
    "test_sequences",
    "prompts",
    "replies",
}
_COUNTS = {"prompts", "bits_per_weight", "head_bits"}
_HEADLINE = {"task_score", "kl", "worst_kl", "top1", "loss"}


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
    replies: dict[str, task_results.Graded]  # of the `export` and the `initial` one, if any

    @property
    def passed(self) -> bool:
        """Whether all its gates hold."""
        return all(gate.holds for gate in self.judged)


@dataclass(frozen=True)
class Shared:
    """What all entries of a run have in common."""

    base: pins.Pin
    notices: Path  # its card and licence files
    teacher: str  # its name
    recipe: dict[str, Any]
    calibration: dict[str, Any]  # its manifest
    epoch_in_float: int  # that was kept before the rounding
    tokens: Path
    original: Path  # the original model's scores
    tuned_float: Path
    templates: Path
    task: task_results.Baselines | None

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
    if p.run.learns and "float" in metrics and not p.run.has_other_teacher:
        metrics["kl_against"] = summary.TUNED_FLOAT
    replies = {}
    if shared.task:
        files = {"export": paths.REPLIES, "initial": grading.INITIAL_REPLIES}
        replies = {n: task_results.graded(shared.task.task, scores / f) for n, f in files.items()}
        metrics = shared.task.metrics_with(metrics, replies["export"])
        metrics["initial"] = task_results.headline(replies["initial"]) | metrics["initial"]
    tasks = artifacts.read_manifest(lm_eval)["metrics"]
    judged = gates.apply(p, entry, metrics)
    return Result(
        entry,
        export,
        scores,
        curves,
        metrics,
        notes,
        rounding,
        layers,
        speed,
        tasks,
        judged,
        replies,
    )


def published(results: list[Result]) -> dict[str, Any]:
    """Returns metrics/eval.json: the first entry's scores, and under `formats` each one's own."""
    formats = {}
    for result in results:
        scores = {name: score for name, score in result.metrics.items() if name not in _OF_THE_RUN}
        for model in scores.keys() & {"initial", "baseline"}:
            scores[model] = {name: s for name, s in scores[model].items() if name in _HEADLINE}
        formats[result.entry.name] = {"passed": result.passed, **scores}
    first = results[0].metrics
    initial = {name: score for name, score in first["initial"].items() if name not in _COUNTS}
    passed = all(result.passed for result in results)
    return {"passed": passed, **first, "initial": initial, "formats": formats}


def verdict(results: list[Result]) -> dict[str, Any]:
    """Returns the verdict on these entries together, as `gates.described` gives it."""
    return gates.described(gates.together({result.entry.name: result.judged for result in results}))


def task_table(result: Result, shared: Shared) -> list[list[str]]:
    """Returns rows of text with each model's scores on the user's task, and lm-eval's."""
    models = shared.task.models if shared.task else {}
    others = {name: model.scores for name, model in models.items()}
    return summary.task(result.metrics, others, result.tasks)


def on_kinds(result: Result, shared: Shared, run: Run) -> str:
    """Returns what a reader must know about the KL on each kind of text."""
    said = diagnosis.of_calibration(shared.calibration, result.rounding)
    if run.learns and run.trains and "float" not in result.metrics:
        said += (
            " This model learnt after it was rounded, so the export's KL also holds what it has "
            "learnt. Only the untuned model's shows what rounding cost."
        )
    return said.strip()


def of_tuning(result: Result, shared: Shared) -> dict[str, Any]:
    """Returns a `table` and a `sentence` on what tuning in float changed, if it was to learn."""
    if summary.references(result.metrics)[1] != summary.TUNED_FLOAT:
        return {}
    replies = {str(case.kind) for case in shared.task.task.cases} if shared.task else set()
    nearest = artifacts.read_manifest(shared.tuned_float)["nearest_kind"]
    learnt, moved = diagnosis.learnt_kinds(replies, nearest), result.metrics["float"]["kl_by_kind"]
    return {
        "table": summary.changed(moved, learnt),
        "sentence": diagnosis.of_forgetting(moved, learnt),
    }


def ladder(results: list[Result]) -> list[list[str]]:
    """Returns rows of text with the entries' scores side by side, if there are several."""
    formats = {result.entry.name: result.metrics for result in results}
    return summary.ladder(formats, [result.tasks for result in results]) if results[1:] else []
