"""The original, the untuned and the tuned model's scores together, and what they say."""

import statistics
from pathlib import Path
from typing import Any

from stages.core import artifacts, pins

DETAILS = "details.json"  # in an evaluation's folder: the scores of each prompt and sequence
_ROWS = {
    "similarity": ("Similarity", ".3f"),
    "kl": ("KL divergence", ".4f"),
    "perplexity": ("Perplexity", ".3f"),
    "top1": ("Top-1 agreement", ".1%"),
    "size_mb": ("Size, MB", ",.1f"),
}


def gather(tuned: Path, untuned: Path, teacher_pin: Path) -> dict[str, Any]:
    """The content of metrics/eval.json."""
    last, first = artifacts.read_manifest(tuned), artifacts.read_manifest(untuned)
    beside = {"initial": first["metrics"], "original": last["original"]}
    return {**last["metrics"], "kl_against": pins.read(teacher_pin).name, **beside}


def table(metrics: dict[str, Any]) -> list[list[str]]:
    """With its header. The original is its own reference, unless there is another teacher."""
    itself = {"similarity": 1.0, "kl": 0.0, "top1": 1.0}
    columns = itself | metrics["original"], metrics["initial"], metrics

    def cell(column: dict[str, float], key: str, form: str) -> str:
        interval = column.get(f"{key}_ci95")
        return f"{column[key]:{form}}" + ("" if interval is None else f" ± {interval:{form}}")

    rows = [[name, *(cell(c, key, form) for c in columns)] for key, (name, form) in _ROWS.items()]
    return [["", "Original", "Untuned", "Tuned"], *rows]


def half_interval(values: list[float]) -> float:
    """Half the width of the mean's 95% confidence interval, by Student's t."""
    from scipy import special

    if len(values) < 2:
        return 2.0  # One prompt says nothing: a mean cosine could be anywhere from -1 to 1.
    standard_error = statistics.stdev(values) / len(values) ** 0.5
    return float(special.stdtrit(len(values) - 1, 0.975) * standard_error)


def paired(before: list[float], after: list[float], higher_is_better: bool) -> dict[str, Any]:
    """The mean change on the same items, and whether its 95% interval leaves out 0."""
    changes = [new - old for old, new in zip(before, after, strict=True)]
    half = half_interval(changes) if len(changes) > 1 else None
    return judged(statistics.fmean(changes), half, len(changes), higher_is_better)


def judged(change: float, half: float | None, count: int, higher_is_better: bool) -> dict[str, Any]:
    if not change and not half:
        outcome = "unchanged"
    elif half is None or abs(change) <= half:
        outcome = "within noise"
    else:
        outcome = "better" if (change > 0) == higher_is_better else "worse"
    return {"change": change, "interval": half, "count": count, "outcome": outcome}
