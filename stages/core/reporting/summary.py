"""The original, the untuned and the tuned model's scores, side by side."""

from pathlib import Path
from typing import Any

from stages.core.base import artifacts, pins

_ROWS = {
    "similarity": ("Similarity", ".3f"),
    "kl": ("KL divergence", ".4f"),
    "perplexity": ("Perplexity", ".3f"),
    "top1": ("Top-1 agreement", ".1%"),
    "size_mb": ("Size, MB", ",.1f"),
}


def gather(
    tuned: Path, untuned: Path, teacher_pin: Path, baseline: Path | None = None
) -> dict[str, Any]:
    """Returns the scores of metrics/eval.json."""
    last, first = artifacts.read_manifest(tuned), artifacts.read_manifest(untuned)
    beside = {"initial": first["metrics"], "original": last["original"]}
    beside |= {"float": last["float"]} if "float" in last else {}
    # Stages that are run by hand may leave no baseline, or one of other data or another size.
    plain = artifacts.read_if_made(baseline) if baseline else {}
    same_data = plain.get("original") == last["original"]
    if same_data and abs(plain["metrics"]["size_mb"] / first["metrics"]["size_mb"] - 1) < 0.02:
        beside["baseline"] = plain["metrics"]
    return {**last["metrics"], "kl_against": pins.read(teacher_pin).name, **beside}


def table(metrics: dict[str, Any]) -> list[list[str]]:
    """Returns rows of text. The original is its own reference, unless there is another teacher."""
    itself = {"similarity": 1.0, "kl": 0.0, "top1": 1.0}
    columns = {"Original": itself | metrics["original"]}
    columns |= {"Plain rounding": metrics["baseline"]} if "baseline" in metrics else {}
    columns |= {"Untuned": metrics["initial"]}
    columns |= {"Tuned float": metrics["float"]} if "float" in metrics else {}
    columns |= {"Tuned": metrics}

    def cell(column: dict[str, float], key: str, form: str) -> str:
        if key not in column:
            return ""
        interval = column.get(f"{key}_ci95")
        return f"{column[key]:{form}}" + ("" if interval is None else f" ± {interval:{form}}")

    rows = [
        [name, *(cell(column, key, form) for column in columns.values())]
        for key, (name, form) in _ROWS.items()
    ]
    return [["", *columns], *rows]
