"""The verdict on an embedding model: what export and tuning have lost, and the user's floors."""

from typing import Any

from stages.core.reporting.embedding_scores import title
from stages.core.reporting.gates import Gate

# An export in 8 bits loses 0.005 at most in docs/benchmarks.md. On few cases even a broken one may
# be within noise, so noise excuses no more than `_MOST_NOISE` and one case.
_EXPORT_LOSS, _MOST_NOISE = 0.02, 0.10
_TO_TUNE = (
    "To score higher: add triplets like the scored cases to data.source, check that its positives "
    "and negatives are not swapped, or try a lower lr."
)
_TO_SCORE = (
    "Name cases in evaluate.pairs for Spearman, evaluate.triplets for accuracy, or "
    "evaluate.retrieval for recall. A model that cannot see skips searches for images."
)


def apply(settings: Any, metrics: dict[str, Any], recipe: dict[str, Any]) -> list[Gate]:
    """Does as `gates.apply`. What was not scored never passes."""
    if not (counts := metrics["cases"]):
        return [Gate("evaluate", "The number of scored cases", 0, 1, "d", _TO_SCORE)]
    to_export = "To lose less in the export: " + (
        "set export.weights to int8, or lower export.group_size."
        if recipe["export.weights"] == "int4"
        else "8 bits are its finest, so try another `model`, or use out/adapter in torch."
    )
    exported, tuned = [], []
    for key, count in counts.items():
        adapter, untuned = metrics["torch"][key], metrics["initial"][key]
        if (limit := settings.max_export_loss) == "auto":
            limit = max(_EXPORT_LOSS, min(metrics["noise"]["torch"][key], _MOST_NOISE + 1 / count))
        if limit is not None:
            said, loss = f"{title(key)} lost in the export", round(adapter - metrics[key], 6)
            exported.append(Gate("gates.max_export_loss", said, loss, limit, ".4f", to_export))
        if (limit := settings.max_tuning_loss) == "auto":  # An idle adapter has lost nothing.
            idle = metrics["torch"] == metrics["initial"]
            limit = None if idle else metrics["noise"]["initial"][key]
        if limit is not None:
            said, loss = f"{title(key)} lost overall", round(untuned - metrics[key], 6)
            advice = _TO_TUNE if untuned - adapter >= adapter - metrics[key] else to_export
            tuned.append(Gate("gates.max_tuning_loss", said, loss, limit, ".4f", advice))
    found = _telling(exported) + _telling(tuned)
    for score in ("spearman", "accuracy", "recall_at_1", "recall_at_10"):
        if (floor := getattr(settings, f"min_{score}")) in ("auto", None):
            continue
        name, keys = f"gates.min_{score}", [key for key in metrics["torch"] if key.endswith(score)]
        if not keys:
            found.append(Gate(name, f"The number of cases for {score}", 0, 1, "d", _TO_SCORE))
        for key in keys:
            advice = to_export if metrics["torch"][key] >= floor else _TO_TUNE
            found.append(Gate(name, title(key), metrics[key], floor, ".4f", advice))
    return found


def _telling(losses: list[Gate]) -> list[Gate]:
    """Returns those that fail, or else the largest."""
    failed = [gate for gate in losses if not gate.holds]
    return failed or sorted(losses, key=lambda gate: -gate.value)[:1]
