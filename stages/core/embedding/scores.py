"""How an embedding model's scores differ from another's on the same cases."""

from typing import Any

import numpy as np

from stages.core.evaluation import intervals

_RESAMPLES = 1000
Details = dict[str, Any]  # the outcome of each case


def title(key: str) -> str:
    """Returns a metric's name in words."""
    return key.replace("_recall", ", recall").replace("_", " ").capitalize()


def spearman(cosines: Any, scored: Any) -> float:
    """Returns the rank correlation, or 0 where either side is constant."""
    varies = np.ptp(cosines) and np.ptp(scored)
    return float(np.corrcoef(_ranks(cosines), _ranks(scored))[0, 1]) if varies else 0.0


def _ranks(values: Any) -> Any:
    """Equal values share the mean of their ranks. `quantmill compare` runs without SciPy."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[places]


def change(key: str, before: Details, after: Details) -> dict[str, Any]:
    """Returns the `intervals.verdict` on Spearman, on the accuracy, or on a recall at 1."""
    if key != "spearman":
        return intervals.paired_change(_hits(key, before), _hits(key, after), higher_is_better=True)
    columns = np.array([before["cosines"], after["cosines"], after["scores"]])
    count = len(after["scores"])

    def gain(pairs: Any) -> float:
        old, new, scores = columns[:, pairs]
        return spearman(new, scores) - spearman(old, scores)

    draws = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))  # a bootstrap
    half = 1.96 * float(np.std([gain(pairs) for pairs in draws]))
    return intervals.verdict(gain(slice(None)), half, count, higher_is_better=True)


def beyond_chance(key: str, chance: float, count: int, risk: float) -> float:
    """Returns the least score on `count` cases that luck reaches with no more than this `risk`."""
    from scipy import stats

    if key == "spearman":  # Over all orders of the pairs, its variance is 1 / (count - 1).
        return round(float(stats.norm.isf(risk) / max(1, count - 1) ** 0.5), 6)
    return round((float(stats.binom.isf(risk, count, chance)) + 1) / count, 6)


def _hits(key: str, details: Details) -> list[float]:
    if key == "accuracy":
        return [float(margin > 0) for margin in details["margins"]]
    name, searches = key.removesuffix("_recall_at_1"), details["ranks"]
    chosen = [name] if name in searches else searches  # FashionIQ's `composed` is all its searches.
    return [float(rank == 1) for search in chosen for rank in searches[search]]
