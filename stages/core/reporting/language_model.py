"""What the report says about a language model."""

from typing import Any

import numpy as np

from stages.core import paths
from stages.core.base import artifacts
from stages.core.reporting import charts, diagnosis, sizing, summary
from stages.core.scoring import intervals
from stages.core.train import objective

_WORST = 8
_SENTENCES = {
    "better": "Tuning lowered the {} by {}, which is more than noise.",
    "worse": "Tuning raised the {} on the test data by {}, which is more than noise.",
    "within noise": "Tuning changed the {} by no more than noise.",
    "unchanged": "Tuning left the {} as it was.",
}


def content(metrics: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
    """Returns the template's values. `model` is the manifest of out/model."""
    layers, tokens = artifacts.read_manifest(paths.LAYERS), artifacts.read_manifest(paths.TOKENS)
    evaluations = paths.INITIAL_EVALUATION, paths.EVALUATION
    before, after = (artifacts.read_record(folder / paths.DETAILS) for folder in evaluations)
    old, new = ([row["similarity"] for row in one["prompts"]] for one in (before, after))
    gains = [("Similarity", "prompts", intervals.paired_change(old, new, True))] if old else []
    for title, key in [("KL divergence", "kl"), ("Cross-entropy", "loss")]:
        change = intervals.paired_change(before[key], after[key], higher_is_better=False)
        gains.append((title, "test sequences", change))
    aim = objective.BY_NAME[model["recipe"]["finetune.objective"]]
    gain = intervals.paired_change(before[aim.metric], after[aim.metric], higher_is_better=False)
    amount = np.format_float_positional(abs(gain["change"]), 2, fractional=False, trim="-")
    itself = not aim.learns_anew("kl_to_original" in metrics)
    notes = diagnosis.of_rounding(metrics, aim.title)
    notes += diagnosis.of_training(paths.VALIDATION_CURVE, model["recipe"], itself)
    return {
        "model": model,
        "metrics": metrics,
        "table": summary.table(metrics),
        "kinds": summary.by_kind(metrics),
        "calibration": diagnosis.of_calibration(artifacts.read_manifest(paths.CALIBRATION)),
        "gains": gains,
        "verdict": _SENTENCES[gain["outcome"]].format(aim.title, amount),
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
