"""What the report says about a language model."""

from typing import Any

import numpy as np

from stages.core import paths
from stages.core.evaluation import intervals
from stages.core.pipeline import artifacts
from stages.core.pipeline.run_kind import Run
from stages.core.report import charts, diagnosis, sizing, summary, task_results
from stages.core.report.results import (
    Result,
    Shared,
    ladder,
    of_tuning,
    on_kinds,
    task_table,
    verdict,
)

_WORST = 8
_AIMS = {"kl": "KL divergence", "loss": "cross-entropy"}  # by the score that tuning lowers
_GAINS = {  # Each has its title, what it is paired over, and whether higher is better.
    "task_score": ("Task score", "replies", True),
    "similarity": ("Similarity", "prompts", True),
    "kl": ("KL divergence", "test sequences", False),
    "loss": ("Cross-entropy", "test sequences", False),
}
_SENTENCES = {
    "better": "Tuning lowered the {} by {}, which is more than noise.",
    "worse": "Tuning raised the {} on the test data by {}, which is more than noise.",
    "within noise": "Tuning changed the {} by no more than noise.",
    "unchanged": "Tuning left the {} as it was.",
}


def content(results: list[Result], shared: Shared, run: Run) -> dict[str, Any]:
    """Returns the template's values. The first format gives all but the verdict and the ladder."""
    first, tokens = results[0], artifacts.read_manifest(shared.tokens)
    metrics, rounding, aim = first.metrics, first.rounding, _AIMS[run.metric]
    files = paths.INITIAL_DETAILS, paths.DETAILS
    before, after = (artifacts.read_record(first.scores / file) for file in files)
    if "float" in metrics:  # Both are rounded from the tuned model, so the original is the start.
        before = artifacts.read_record(shared.original / paths.DETAILS) | {"prompts": []}
    formats = {result.entry.name: result.metrics for result in results}
    for details in (before, after):
        details["similarity"] = [row["similarity"] for row in details["prompts"]]
    if base := shared.task:
        start = base.models["original"] if "float" in metrics else first.replies["initial"]
        for details, model in ((before, start), (after, first.replies["export"])):
            details["task_score"] = [grade.score for grade in model.grades]
    gains = {
        key: (title, items, intervals.paired_change(before[key], after[key], is_higher_better))
        for key, (title, items, is_higher_better) in _GAINS.items()
        if before.get(key)
    }
    _, _, gain = gains.get(run.metric) or gains["loss"]
    amount = np.format_float_positional(abs(gain["change"]), 2, fractional=False, trim="-")
    notes = diagnosis.of_rounding(metrics, aim)
    notes += diagnosis.of_training(metrics["tuning"], shared.recipe_of([first]), not run.learns)
    return {
        "gates": verdict(results),
        "entry": first.entry,
        "metrics": metrics,
        "task": task_table(first, shared),
        "confusions": task_results.confusions(base.task, first.replies["export"]) if base else [],
        "rows": task_results.worst_rows(base, first.replies["export"]) if base else [],
        "titles": summary.TITLES,
        "references": summary.references(metrics),
        "changed": of_tuning(first, shared),
        "ladder": ladder(results),
        "ladder_chart": sizing.ladder_chart(formats) if len(formats) > 1 else "",
        "table": summary.table(metrics),
        "kinds": summary.by_kind(metrics),
        "calibration": on_kinds(first, shared, run),
        "gains": list(gains.values()),
        "verdict": _SENTENCES[gain["outcome"]].format(
            aim if run.metric in gains else "cross-entropy", amount
        ),
        "notes": notes,
        "outcome": gain["outcome"],
        "curves": charts.losses(*first.curves),
        "layers": _layer_charts(first.layers),
        "layers_are_untuned": "tuned" not in first.layers,
        "above_four_bits": rounding["above_four_bits"],
        "schemes": sizing.scheme_grid(rounding["schemes"]),
        "experts": rounding["experts"],
        "worst": sorted(after["prompts"], key=lambda row: row["similarity"])[:_WORST],
        "speed": first.speed,
        "tasks": first.tasks,
        "example": tokens["example"],
        "remarks": tokens["remarks"],
        "outlook": sizing.outlook(rounding["plan"], metrics, first.entry),
    }


def _layer_charts(layers: dict[str, Any]) -> list[str]:
    titles = {"own": "Each layer's own error, %", "accumulated": "Accumulated error, %"}
    drawn = []
    for kind, title in titles.items():
        lines: dict[str, charts.Line] = {
            name: [(block, 100 * error) for block, error in enumerate(errors[kind])]
            for name, errors in layers.items()
        }
        if all(lines.values()):
            drawn.append(charts.draw(title, "Layer", lines, from_zero=True))
    return drawn
