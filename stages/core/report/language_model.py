"""What the report says about a language model."""

from typing import Any

import numpy as np

from stages.core import paths
from stages.core.evaluation import intervals
from stages.core.pipeline import artifacts
from stages.core.pipeline.run_kind import Run
from stages.core.report import charts, diagnosis, sizing, summary
from stages.core.report.results import Result, Shared, ladder, verdict

_WORST, _ROWS = 8, 30
_AIMS = {"kl": "KL divergence", "loss": "cross-entropy"}  # by the score that tuning lowers
_GAINS = {  # Each has its title, what it is paired over, and whether higher is better.
    "exact_match": ("Exact match", "replies", True),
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
        "task": summary.task(metrics, first.tasks),
        "rows": _held_out_rows(first, shared),
        "ladder": ladder(results),
        "ladder_chart": sizing.ladder_chart(formats) if len(formats) > 1 else "",
        "table": summary.table(metrics),
        "kinds": summary.by_kind(metrics),
        "calibration": diagnosis.of_calibration(shared.calibration, rounding),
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


def _held_out_rows(result: Result, shared: Shared) -> list[dict[str, Any]]:
    """Returns some requests with each model's reply: first those that the export got most wrong."""
    folders = {
        "Original": shared.original,
        "Tuned float": shared.tuned_float,
        "Export": result.scores,
    }
    files = {title: folder / paths.REPLIES for title, folder in folders.items()}
    given = {title: artifacts.read_record(file) for title, file in files.items() if file.exists()}
    if not given:
        return []
    asked, exports = (
        artifacts.read_record(shared.tokens / paths.REQUESTS)["requests"],
        given["Export"],
    )
    order = sorted(
        range(len(asked)), key=lambda n: (exports["right"][n], exports["similarity"][n : n + 1])
    )
    return [
        asked[n]
        | {"replies": {t: (its["replies"][n], its["right"][n]) for t, its in given.items()}}
        for n in order[:_ROWS]
    ]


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
