"""The verdict on an embedding model: whether it beats chance, what it has lost, and its floors."""

from typing import Any

from stages.core.embedding.scores import beyond_chance, title
from stages.core.evaluation.gates import Gate

# An export in 8 bits loses 0.005 at most in docs/benchmarks.md. On few cases even a broken one may
# be within noise, so noise excuses no more than `_MOST_NOISE` and one case.
_EXPORT_LOSS, _MOST_NOISE = 0.02, 0.10
# Random vectors pass at most so often. With fewer cases, one score need not beat chance by itself.
_LUCK, _ENOUGH_CASES, _MOST_CASES = 0.025, 30, 10**6
_NONE_KEPT = (
    "No step lowered the validation loss, so this is the untuned model. If that loss rose, lower "
    "lr; if it stood still, raise lr. To export the untuned model, set finetune.epochs to 0."
)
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
    gates = _telling(exported) + _telling(tuned) + _against_chance(settings, metrics)
    if recipe["finetune.epochs"] and metrics.get("tuning", {}).get("kept_step") == 0:
        gates.append(Gate("finetune.epochs", "Tuned states that were kept", 0, 1, "d", _NONE_KEPT))
    for score in ("spearman", "accuracy", "recall_at_1", "recall_at_10"):
        if (floor := getattr(settings, f"min_{score}")) in ("auto", None):
            continue
        name, keys = f"gates.min_{score}", [key for key in metrics["torch"] if key.endswith(score)]
        if not keys:
            gates.append(Gate(name, f"The number of cases for {score}", 0, 1, "d", _TO_SCORE))
        for key in keys:
            advice = to_export if metrics["torch"][key] >= floor else _TO_TUNE
            gates.append(Gate(name, title(key), metrics[key], floor, ".4f", advice))
    return gates


def _against_chance(settings: Any, metrics: dict[str, Any]) -> list[Gate]:
    """Every score with enough cases must beat chance, and at least one score in any event."""
    chances, gates, required = metrics.get("chance", {}), [], []
    for key, (chance, count) in chances.items():
        floor = "min_recall_at_1" if key.endswith("recall_at_1") else f"min_{key}"
        if getattr(settings, floor) is None:
            continue
        risk, score = _LUCK / len(chances), metrics[key]
        limit = beyond_chance(key, chance, count, risk)
        advice = _to_beat_chance(key, score, chance, count, risk) if score < limit else ""
        gate = Gate(f"gates.{floor}", f"{title(key)} against chance", score, limit, ".4f", advice)
        gates.append(gate)
        if count >= _ENOUGH_CASES or gate.holds:
            required.append(gate)
    return required or gates


def _to_beat_chance(key: str, score: float, chance: float, count: int, risk: float) -> str:
    if chance == 1:
        return f"{title(key)}: every answer is right. Add wrong ones, as rows without a query."
    needed = count
    while needed < _MOST_CASES and score < beyond_chance(key, chance, needed, risk):
        needed += 1 + needed // 20
    if needed >= _MOST_CASES:
        return f"A score is no better than that of random vectors. {_TO_TUNE}"
    return (
        f"{title(key)}: {score:.3f} on {count:,} distinct cases could be luck, as random vectors "
        f"give {chance:.3f}. To tell, it takes about {needed:,} cases under `evaluate`."
    )


def _telling(losses: list[Gate]) -> list[Gate]:
    """Returns those that fail, or else the largest."""
    failed = [gate for gate in losses if not gate.holds]
    return failed or sorted(losses, key=lambda gate: -gate.value)[:1]
