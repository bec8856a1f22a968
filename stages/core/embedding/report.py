"""What the report and the model card say about an embedding model."""

from pathlib import Path
from typing import Any

import numpy as np

from stages.core import paths
from stages.core.base import artifacts
from stages.core.embedding import evaluation
from stages.core.embedding.cases import Cases
from stages.core.reporting import charts
from stages.core.scoring import intervals

_RESAMPLES, _WORST = 1000, 8
_SENTENCES = {
    "better": "Tuning raised {} by more than noise.",
    "worse": "Tuning lowered {} by more than noise.",
    "within noise": "Tuning changed {} by no more than noise.",
    "unchanged": "Tuning left {} as it was.",
}


def gather(export: Path, adapter: Path, untuned: Path) -> dict[str, Any]:
    """Returns the content of metrics/eval.json."""
    last, middle, first = (
        artifacts.read_manifest(f)["metrics"] for f in (export, adapter, untuned)
    )
    return {**last, "torch": middle, "initial": first}


def table(metrics: dict[str, Any]) -> list[list[str]]:
    """Returns the scores as rows of text, with a header."""
    columns = metrics["initial"], metrics["torch"], metrics
    rows = [[_name(key), *(f"{one[key]:.3f}" for one in columns)] for key in metrics["initial"]]
    size = ["Size, MB", "", "", f"{metrics['size_mb']:,.1f}"]
    return [["", "Untuned", "Adapter", "Export"], *rows, size]


def content(
    metrics: dict[str, Any],
    model: dict[str, Any],
    evaluations: tuple[Path, Path],
    curves: tuple[Path, Path],
    cases: Cases,
) -> dict[str, Any]:
    """Returns the template's values. The evaluations are the untuned model's and the export's."""
    before, after = (artifacts.read_record(folder / paths.DETAILS) for folder in evaluations)
    gains = []
    if cases.pairs:
        scored = [score for *_, score in cases.pairs]
        gains.append(("Spearman", "pairs", _resampled(before["cosines"], after["cosines"], scored)))
    if cases.triplets:
        old, new = ([float(margin > 0) for margin in one["margins"]] for one in (before, after))
        gains.append(
            ("Accuracy", "triplets", intervals.paired_change(old, new, higher_is_better=True))
        )
    for name in after["ranks"]:
        old, new = ([float(rank == 1) for rank in one["ranks"][name]] for one in (before, after))
        gain = intervals.paired_change(old, new, higher_is_better=True)
        gains.append((_name(f"{name}_recall_at_1"), "queries", gain))
    outcome = gains[0][2]["outcome"] if gains else ""
    wrong = sorted(row for row in zip(after["margins"], cases.triplets, strict=True) if row[0] <= 0)
    return {
        "model": model,
        "metrics": metrics,
        "table": table(metrics),
        "gains": gains,
        "verdict": _SENTENCES[outcome].format(gains[0][0]) if gains else "Nothing was scored.",
        "outcome": outcome,
        "curves": charts.losses(*curves),
        "wrong": [triplet for _, triplet in wrong[:_WORST]],
    }


def _name(key: str) -> str:
    return key.replace("_recall", ", recall").replace("_", " ").capitalize()


def _resampled(before: list[float], after: list[float], scored: list[float]) -> dict[str, Any]:
    """The change in Spearman, with the interval of a bootstrap over the pairs."""
    columns = np.array([before, after, scored])

    def change(chosen: Any) -> float:
        old, new, right = columns[:, chosen]
        return evaluation.spearman(new, right) - evaluation.spearman(old, right)

    draws = np.random.default_rng(0).integers(len(scored), size=(_RESAMPLES, len(scored)))
    half = 1.96 * float(np.std([change(chosen) for chosen in draws]))
    return intervals.verdict(change(slice(None)), half, len(scored), higher_is_better=True)
