"""Confidence intervals, and whether a change is more than noise."""

import math
import statistics
from typing import Any

_Z = 1.96  # standard errors, for 95%


def half_width(values: list[float]) -> float:
    """Returns half the width of the mean's 95% confidence interval, by Student's t."""
    if len(values) < 2:
        return 2.0  # One prompt says nothing: a mean cosine could be anywhere from -1 to 1.
    standard_error = statistics.stdev(values) / len(values) ** 0.5
    return float(_t_for_95(len(values) - 1) * standard_error)


def _t_for_95(freedom: int) -> float:
    """Bisects the series of Abramowitz and Stegun, 26.7.3 and 4. `compare` runs without SciPy."""
    low, high, is_odd = 0.0, math.pi / 2, freedom % 2
    for _ in range(48):
        angle = (low + high) / 2
        term, total = math.cos(angle) ** is_odd, 0.0
        for power in range(is_odd, freedom - 1, 2):
            total += term
            term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
        within = (angle * is_odd + math.sin(angle) * total) / (math.pi / 2) ** is_odd
        low, high = (angle, high) if within < 0.95 else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def of_share(share: float, count: int) -> float:
    """Returns how far Wilson's 95% interval for a share of so many reaches, on its longer side."""
    pull = _Z**2 / count
    half = (pull * share * (1 - share) + pull**2 / 4) ** 0.5
    return float((half + pull * abs(0.5 - share)) / (1 + pull))


def count_to_tell(share: float, other: float) -> int:
    """Returns the fewest items on which Wilson's 95% interval for `share` leaves out `other`."""
    return int(_Z**2 * other * (1 - other) / (share - other) ** 2) + 1


def paired_change(
    before: list[float], after: list[float], higher_is_better: bool
) -> dict[str, Any]:
    """Returns the `verdict` on the mean change of the same items."""
    changes = [new - old for old, new in zip(before, after, strict=True)]
    half = half_width(changes) if len(changes) > 1 else None
    return verdict(statistics.fmean(changes), half, len(changes), higher_is_better)


def verdict(
    change: float, half: float | None, count: int, higher_is_better: bool
) -> dict[str, Any]:
    """Returns the change with its outcome: better, worse, unchanged or within noise."""
    if not change and not half:
        outcome = "unchanged"
    elif half is None or abs(change) <= half:
        outcome = "within noise"
    else:
        outcome = "better" if (change > 0) == higher_is_better else "worse"
    return {"change": change, "interval": half, "count": count, "outcome": outcome}
