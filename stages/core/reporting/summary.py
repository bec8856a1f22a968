"""The original, the untuned and the tuned model's scores, side by side."""

from statistics import fmean
from typing import Any

from stages.core import paths
from stages.core.base import artifacts, curve_files, pins

_ROWS = {
    "similarity": ("Similarity", ".3f"),
    "kl": ("KL divergence", ".4f"),
    "perplexity": ("Perplexity", ".3f"),
    "top1": ("Top-1 agreement", ".1%"),
    "runaway": ("Answers that run away", ".1%"),
    "size_mb": ("Size, MB", ",.1f"),
}


def gather() -> dict[str, Any]:
    """Returns the scores of metrics/eval.json."""
    last, first, plain = map(
        artifacts.read_manifest, (paths.EVALUATION, paths.INITIAL_EVALUATION, paths.BASELINE)
    )
    beside = {"initial": first["metrics"], "original": last["original"]}
    beside |= {"float": last["float"]} if "float" in last else {}
    beside |= {"baseline": plain["metrics"]} if "metrics" in plain else {}
    steps, checks = map(curve_files.read, (paths.LOSS_CURVE, paths.VALIDATION_CURVE))
    trained = [row["loss"] for row in checks if row["step"] and row.get("rounded", 1)]
    beside["tuning"] = {"steps": len(steps), "loss_before": checks[0]["loss"]}
    beside["tuning"] |= {"loss_after": min(trained)} if trained else {}
    against = paths.shareable(pins.read(paths.TEACHER_PIN).name)
    return {**last["metrics"], "kl_against": against, **beside}


def _columns(metrics: dict[str, Any]) -> dict[str, Any]:
    titles = {"baseline": "Plain rounding", "initial": "Untuned", "float": "Tuned float"}
    beside = {title: metrics[key] for key, title in titles.items() if key in metrics}
    return beside | {"Tuned": metrics}


def by_kind(metrics: dict[str, Any]) -> list[list[str]]:
    """Returns rows of text with the KL on each kind of the built-in test text, the worst first."""
    columns = {title: one for title, one in _columns(metrics).items() if "kl_by_kind" in one}
    kinds = sorted(metrics["kl_by_kind"], key=metrics["kl_by_kind"].get, reverse=True)
    rows = {kind: [column["kl_by_kind"][kind] for column in columns.values()] for kind in kinds}
    rows["Mean"] = [fmean(column["kl_by_kind"].values()) for column in columns.values()]
    rows["99th percentile"] = [column["kl_p99"] for column in columns.values()]
    cells = ([name, *(f"{value:.4f}" for value in row)] for name, row in rows.items())
    return [["KL by kind of text", *columns], *cells]


def table(metrics: dict[str, Any]) -> list[list[str]]:
    """Returns rows of text. The original is its own reference, unless there is another teacher."""
    itself = {"similarity": 1.0, "kl": 0.0, "top1": 1.0}
    columns = {"Original": itself | metrics["original"]} | _columns(metrics)

    def cell(column: dict[str, float], key: str, form: str) -> str:
        if key not in column:
            return ""
        interval = column.get(f"{key}_ci95")
        return f"{column[key]:{form}}" + ("" if interval is None else f" ± {interval:{form}}")

    rows = [
        [name, *(cell(column, key, form) for column in columns.values())]
        for key, (name, form) in _ROWS.items()
        if key in metrics
    ]
    return [["", *columns], *rows]
