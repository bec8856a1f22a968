"""What the report says about a language model."""

from typing import Any

import numpy as np

from stages.core import paths
from stages.core.evaluation import intervals
from stages.core.pipeline import artifacts
from stages.core.report import charts, diagnosis, sizing, summary
from stages.core.train import objective

_WORST, _ROWS = 8, 30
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


def content(metrics: dict[str, Any], model: dict[str, Any], gguf: dict[str, Any]) -> dict[str, Any]:
    """Returns the template's values. `model` is the manifest of out/model."""
    layers, tokens = artifacts.read_manifest(paths.LAYERS), artifacts.read_manifest(paths.TOKENS)
    evaluations = paths.INITIAL_EVALUATION, paths.EVALUATION
    before, after = (artifacts.read_record(folder / paths.DETAILS) for folder in evaluations)
    if "float" in metrics:  # Both are rounded from the tuned model, so the original is the start.
        before = artifacts.read_record(paths.ORIGINAL_EVALUATION / paths.DETAILS) | {"prompts": []}
    aim = objective.BY_NAME[model["recipe"]["finetune.objective"]]
    for details in (before, after):
        details["similarity"] = [row["similarity"] for row in details["prompts"]]
    gains = {
        key: (title, items, intervals.paired_change(before[key], after[key], is_higher_better))
        for key, (title, items, is_higher_better) in _GAINS.items()
        if before.get(key)
    }
    _, _, gain = gains.get(aim.metric) or gains["loss"]
    amount = np.format_float_positional(abs(gain["change"]), 2, fractional=False, trim="-")
    itself = not aim.learns_anew("kl_to_original" in metrics)
    notes = diagnosis.of_rounding(metrics, aim.title)
    notes += diagnosis.of_training(metrics["tuning"], model["recipe"], itself)
    return {
        "model": model,
        "metrics": metrics,
        "task": summary.task(metrics, artifacts.read_manifest(paths.LM_EVAL)["metrics"]),
        "rows": _held_out_rows(),
        "ladder": summary.ladder(gguf) if gguf else [],
        "ladder_chart": sizing.ladder_chart(gguf, metrics) if gguf else "",
        "table": summary.table(metrics),
        "kinds": summary.by_kind(metrics),
        "calibration": diagnosis.of_calibration(artifacts.read_manifest(paths.CALIBRATION)),
        "gains": list(gains.values()),
        "verdict": _SENTENCES[gain["outcome"]].format(
            aim.title if aim.metric in gains else "cross-entropy", amount
        ),
        "notes": notes,
        "outcome": gain["outcome"],
        "curves": charts.losses(paths.LOSS_CURVE, paths.VALIDATION_CURVE),
        "layers": _layer_charts(layers),
        "above_four_bits": layers.get("above_four_bits", []),
        "schemes": sizing.scheme_grid(layers.get("schemes", {})),
        "experts": layers.get("experts"),
        "worst": sorted(after["prompts"], key=lambda row: row["similarity"])[:_WORST],
        "speed": artifacts.read_manifest(paths.SPEED),
        "tasks": artifacts.read_manifest(paths.LM_EVAL)["metrics"],
        "example": tokens["example"],
        "remarks": tokens["remarks"],
        "outlook": sizing.outlook(artifacts.read_manifest(paths.PLAN), metrics),
    }


def _held_out_rows() -> list[dict[str, Any]]:
    """Returns some requests with each model's reply: first those that the export got most wrong."""
    folders = {
        "Original": paths.ORIGINAL_EVALUATION,
        "Tuned float": paths.FLOAT_EVALUATION,
        "Export": paths.EVALUATION,
    }
    files = {title: folder / paths.REPLIES for title, folder in folders.items()}
    given = {title: artifacts.read_record(file) for title, file in files.items() if file.exists()}
    if not given:
        return []
    asked, own = artifacts.read_record(paths.TOKENS / paths.REQUESTS)["requests"], given["Export"]
    order = sorted(range(len(asked)), key=lambda n: (own["right"][n], own["similarity"][n : n + 1]))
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
            name: [(block, 100 * error) for block, error in enumerate(found[kind])]
            for name, found in layers.items()
            if name in ("untuned", "tuned")
        }
        if all(lines.values()):
            drawn.append(charts.draw(title, "Layer", lines, from_zero=True))
    return drawn
