"""The scores of the original, the export and the models between them, side by side."""

from pathlib import Path
from statistics import fmean
from typing import Any

from stages.core.pipeline import artifacts

_ROWS = {
    "similarity": ("Similarity to the original's answers", ".3f"),
    "kl": ("KL divergence", ".4f"),
    "perplexity": ("Perplexity", ".3f"),
    "top1": ("Top-1 agreement", ".1%"),
    "runaway": ("Answers that run away", ".1%"),
    "size_mb": ("Size, MB", ",.1f"),
}
TUNED_FLOAT = "the tuned float model"
TITLES = {"original": "Original", "float": "Tuned float", "export": "Export"}


def tuning(loss_curve: Path, validation_curve: Path, kept_epoch: int) -> dict[str, float]:
    """Returns the steps, what is kept, and the validation loss before and at its best after."""
    steps, checks = artifacts.read_curve(loss_curve), artifacts.read_curve(validation_curve)
    course: dict[str, float] = {"steps": len(steps), "kept_epoch": kept_epoch}
    course |= {"loss_before": checks[0]["loss"]} if checks else {}
    trained = [
        r["loss"] for r in checks if r["step"] and r.get("rounded") == checks[-1].get("rounded")
    ]
    return course | ({"loss_after": min(trained)} if trained else {})


def references(metrics: dict[str, Any]) -> tuple[str, str]:
    """Returns the model that the KL is measured against on the test data, and on the kinds."""
    source = TUNED_FLOAT if {"float", "kl_to_original"} <= metrics.keys() else "the original"
    return "the teacher" if "kl" in metrics["original"] else source, source


def task(metrics: dict[str, Any], others: dict[str, Any], tasks: dict[str, Any]) -> list[list[str]]:
    """Returns rows of text with the export's and the `others`' scores on the task, or none."""
    columns = {TITLES[name]: scores for name, scores in (others | {"export": metrics}).items()}
    rows, blanks = _of_the_task(columns, metrics), [""] * len(others)
    rows += [[title, *blanks, score] for title, score in _of_lm_eval(tasks).items()]
    notes = metrics.get("replies")
    title = f"Against {notes['count']:,} held-out replies ({notes['kinds']})" if notes else "Task"
    return [[title, *columns], *rows] if rows else []


def _of_the_task(columns: dict[str, Any], metrics: dict[str, Any]) -> list[list[str]]:
    if "replies" not in metrics:
        return []
    is_own = metrics["replies"]["scorer"] != "auto"
    wanted = {"task_score": ("Task score" + ", by task.scorer" * is_own, ".1%")}
    if is_own or "reply_similarity" in metrics:  # Otherwise the task's score is the exact match.
        wanted["reply_similarity"] = "Similarity to the expected reply", ".3f"
        wanted["exact_match"] = "Exact match", ".1%"
    rows, parts = _rows(wanted, columns, metrics), [c.get("task", {}) for c in columns.values()]
    for key, title in {"valid": "Replies that parse", "tool": "Right tool"}.items():
        rows += [[title, *(f"{part[key]:.1%}" for part in parts)]] if key in parts[0] else []
    for name in parts[0].get("fields", ()):
        rows.append([f"Right field {name}", *(f"{part['fields'][name]:.1%}" for part in parts)])
    return rows


def ladder(files: dict[str, Any], tasks: list[dict[str, Any]]) -> list[list[str]]:
    """Returns rows of text with the size and the scores of each format, and its `tasks`'."""
    first, scores = next(iter(files.values())), list(map(_of_lm_eval, tasks))
    against, source = references(first)
    wanted = {"bits_per_weight": ("Bits a weight", ".2f"), "size_mb": _ROWS["size_mb"]}
    wanted["kl"] = f"KL divergence from {against}", ".4f"
    wanted["top1"] = f"Top-1 agreement with {against}", ".1%"
    if source != TUNED_FLOAT:
        wanted |= {key: _ROWS[key] for key in ("similarity", "runaway")}
    if against != TUNED_FLOAT:
        wanted["kl_to_float"] = f"KL divergence from {TUNED_FLOAT}", ".4f"
    rows = [[title, *(column.get(title, "") for column in scores)] for title in scores[0]]
    kinds = [[f"KL from {source}: {name}", *cells] for name, *cells in _by_kind(files, first)]
    rows = [*_of_the_task(files, first), *rows, *_rows(wanted, files, first), *kinds]
    return [["Format", *files], *rows]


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
    titles |= {"export": "Export", "weights_only": "Weights alone"}
    models = metrics | {"export": metrics}
    return {title: models[key] for key, title in titles.items() if key in models}


def by_kind(metrics: dict[str, Any]) -> list[list[str]]:
    """Returns rows of text with the KL on each kind of the built-in test text, the worst first."""
    columns, source = _columns(metrics), references(metrics)[1]
    if source == TUNED_FLOAT:
        del columns["Tuned float"]
    return [[f"KL from {source}, by kind of text", *columns], *_by_kind(columns, metrics)]


def changed(moved: dict[str, float], learnt: set[str]) -> list[list[str]]:
    """Returns rows of text with how far tuning moved the model, with the `learnt` kinds last."""
    kinds = sorted(moved, key=lambda kind: (kind in learnt, -moved[kind]))
    rows = [[kind + " (like your data)" * (kind in learnt), f"{moved[kind]:.4f}"] for kind in kinds]
    return [["KL from the original, by kind of text", "Tuned float"], *rows]


def _by_kind(columns: dict[str, Any], leading: dict[str, Any]) -> list[list[str]]:
    kinds = sorted(leading["kl_by_kind"], key=leading["kl_by_kind"].get, reverse=True)
    rows = {kind: [column["kl_by_kind"][kind] for column in columns.values()] for kind in kinds}
    rows["Mean"] = [fmean(column["kl_by_kind"].values()) for column in columns.values()]
    rows["99th percentile"] = [column["kl_p99"] for column in columns.values()]
    return [[name, *(f"{value:.4f}" for value in row)] for name, row in rows.items()]


def table(metrics: dict[str, Any]) -> list[list[str]]:
    """Returns rows of text with the scores on the test data. The corner names their reference."""
    itself, (against, source) = {"kl": 0.0, "top1": 1.0}, references(metrics)
    columns = {"Original": {"similarity": 1.0} | metrics["original"]} | _columns(metrics)
    if title := {TUNED_FLOAT: "Tuned float", "the original": "Original"}.get(against):
        columns[title] = columns[title] | itself
    # After tuning, the answers' distance from the original's is neither a gain nor a cost.
    unshown = ("similarity", "runaway") if source == TUNED_FLOAT else ()
    wanted = {key: row for key, row in _ROWS.items() if key not in unshown}
    return [[f"Against {against}", *columns], *_rows(wanted, columns, metrics)]
