"""The scores of the original, the export and the models between them, side by side."""

from pathlib import Path
from statistics import fmean
from typing import Any

from stages.core.pipeline import artifacts

_ROWS = {
    "similarity": ("Similarity", ".3f"),
    "kl": ("KL divergence", ".4f"),
    "perplexity": ("Perplexity", ".3f"),
    "top1": ("Top-1 agreement", ".1%"),
    "runaway": ("Answers that run away", ".1%"),
    "size_mb": ("Size, MB", ",.1f"),
}
_OF_THE_TASK = {
    "exact_match": ("Exact match", ".1%"),
    "reply_similarity": ("Similarity to the expected reply", ".3f"),
}


def tuning(loss_curve: Path, validation_curve: Path, kept_epoch: int) -> dict[str, float]:
    """Returns the steps, what is kept, and the validation loss before and at its best after."""
    steps, checks = artifacts.read_curve(loss_curve), artifacts.read_curve(validation_curve)
    course: dict[str, float] = {"steps": len(steps), "kept_epoch": kept_epoch}
    course |= {"loss_before": checks[0]["loss"]} if checks else {}
    trained = [
        r["loss"] for r in checks if r["step"] and r.get("rounded") == checks[-1].get("rounded")
    ]
    return course | ({"loss_after": min(trained)} if trained else {})


def task(metrics: dict[str, Any], tasks: dict[str, Any]) -> list[list[str]]:
    """Returns rows of text with the scores on the user's task and lm-eval's, or none."""
    models = {"Original": "original", "Tuned float": "float"}
    columns = {t: metrics[key] for t, key in models.items() if key in metrics} | {"Export": metrics}
    rows = _rows(_OF_THE_TASK, columns, metrics)
    rows = rows if metrics.get("replies", {}).get("are_short") else rows[::-1]
    blanks = [""] * (len(columns) - 1)
    rows += [[title, *blanks, score] for title, score in _of_lm_eval(tasks).items()]
    title = (
        f"On {metrics['replies']['count']:,} held-out replies" if "replies" in metrics else "Task"
    )
    return [[title, *columns], *rows] if rows else []


def ladder(files: dict[str, Any], tasks: list[dict[str, Any]]) -> list[list[str]]:
    """Returns rows of text with the size and the scores of each format, and its `tasks`'."""
    wanted = _OF_THE_TASK | {"bits_per_weight": ("Bits a weight", ".2f")}
    wanted |= {key: _ROWS[key] for key in ("size_mb", "kl", "top1", "similarity", "runaway")}
    wanted["kl_to_float"] = "KL from the tuned float model", ".4f"
    first = next(iter(files.values()))
    scores = list(map(_of_lm_eval, tasks))
    rows = [[title, *(column.get(title, "") for column in scores)] for title in scores[0]]
    kinds = [[f"KL by kind: {name}", *cells] for name, *cells in _by_kind(files, first)]
    return [["Format", *files], *rows, *_rows(wanted, files, first), *kinds]


def _of_lm_eval(tasks: dict[str, Any]) -> dict[str, str]:
    return {
        f"{name}, {key}": f"{value:.4f}"
        for name, scores in tasks.items()
        for key, value in scores.items()
        if "stderr" not in key
    }


def _rows(
    wanted: dict[str, tuple[str, str]], columns: dict[str, Any], metrics: dict[str, Any]
) -> list[list[str]]:
    def cell(column: dict[str, float], key: str, form: str) -> str:
        if key not in column:
            return ""
        interval = column.get(f"{key}_ci95")
        return f"{column[key]:{form}}" + ("" if interval is None else f" ± {interval:{form}}")

    return [
        [name, *(cell(column, key, form) for column in columns.values())]
        for key, (name, form) in wanted.items()
        if key in metrics
    ]


def _columns(metrics: dict[str, Any]) -> dict[str, Any]:
    """The export before `finetune` has a column only if that stage changed it."""
    titles = {"float": "Tuned float", "baseline": "Plain rounding"}
    if metrics["initial"]["kl"] != metrics["kl"]:
        titles["initial"] = "Rounded" if "float" in metrics else "Untuned"
    return {title: metrics[key] for key, title in titles.items() if key in metrics} | {
        "Export": metrics
    }


def by_kind(metrics: dict[str, Any]) -> list[list[str]]:
    """Returns rows of text with the KL on each kind of the built-in test text, the worst first."""
    return [["KL by kind of text", *_columns(metrics)], *_by_kind(_columns(metrics), metrics)]


def _by_kind(columns: dict[str, Any], leading: dict[str, Any]) -> list[list[str]]:
    kinds = sorted(leading["kl_by_kind"], key=leading["kl_by_kind"].get, reverse=True)
    rows = {kind: [column["kl_by_kind"][kind] for column in columns.values()] for kind in kinds}
    rows["Mean"] = [fmean(column["kl_by_kind"].values()) for column in columns.values()]
    rows["99th percentile"] = [column["kl_p99"] for column in columns.values()]
    return [[name, *(f"{value:.4f}" for value in row)] for name, row in rows.items()]


def table(metrics: dict[str, Any]) -> list[list[str]]:
    """Returns rows of text. The original is its own reference, unless there is another teacher."""
    itself = {"similarity": 1.0, "kl": 0.0, "top1": 1.0}
    columns = {"Original": itself | metrics["original"]} | _columns(metrics)
    return [["", *columns], *_rows(_ROWS, columns, metrics)]
