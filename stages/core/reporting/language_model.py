"""What the report says about a language model."""

from pathlib import Path
from typing import Any

import numpy as np

from stages.core import paths
from stages.core.base import artifacts
from stages.core.reporting import charts, diagnosis, sizing, summary
from stages.core.scoring import intervals

_WORST = 8
_SENTENCES = {
    "better": "Tuning lowered the {} by {}, which is more than noise.",
    "worse": "Tuning raised the {} on the test data by {}, which is more than noise.",
    "within noise": "Tuning changed the {} by no more than noise.",
    "unchanged": "Tuning left the {} as it was.",
}


def content(
    metrics: dict[str, Any],
    model: dict[str, Any],
    evaluations: tuple[Path, Path],
    curves: tuple[Path, Path],
    layers: dict[str, Any],
    speed: dict[str, Any],
    tasks: dict[str, Any],
) -> dict[str, Any]:
    """Returns the template's values. `model` is out/model's manifest; the untuned one is first."""
    before, after = (artifacts.read_record(folder / paths.DETAILS) for folder in evaluations)
    old, new = ([row["similarity"] for row in one["prompts"]] for one in (before, after))
    gains = [
        ("Similarity", "prompts", intervals.paired_change(old, new, higher_is_better=True)),
        (
            "KL divergence",
            "test sequences",
            intervals.paired_change(before["kl"], after["kl"], False),
        ),
        (
            "Cross-entropy",
            "test sequences",
            intervals.paired_change(before["loss"], after["loss"], False),
        ),
    ]
    sft = model["recipe"]["finetune.objective"] == "sft"
    aim, (_, _, gain) = ("cross-entropy", gains[2]) if sft else ("KL divergence", gains[1])
    amount = np.format_float_positional(abs(gain["change"]), 2, fractional=False, trim="-")
    itself = not sft and "kl_to_original" not in metrics
    notes = diagnosis.of_rounding(metrics, aim)
    notes += diagnosis.of_training(curves[1], model["recipe"], itself)
    return {
        "model": model,
        "metrics": metrics,
        "table": summary.table(metrics),
        "gains": gains,
        "verdict": _SENTENCES[gain["outcome"]].format(aim, amount),
        "notes": notes,
        "outcome": gain["outcome"],
        "curves": charts.losses(*curves),
        "layers": _layer_charts(layers),
        "above_four_bits": layers.get("above_four_bits", []),
        "schemes": sizing.scheme_grid(layers.get("schemes", {})),
        "experts": layers.get("experts"),
        "worst": sorted(after["prompts"], key=lambda row: row["similarity"])[:_WORST],
        "speed": speed,
        "tasks": tasks,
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
