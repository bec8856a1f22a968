"""`quantmill compare`: the experiments side by side, the best first, in 100 columns."""

import json
import math
import sys
import textwrap
from pathlib import Path
from typing import Any

from stages.core import paths
from stages.core.embedding import scores as embedding_scores
from stages.core.evaluation import intervals
from stages.core.pipeline import failures
from stages.core.report import experiments, pages
from stages.core.report.experiments import Experiment

WIDTH = 100
_LONGEST_CELL = 24
# Each score's title, its form, and the output that is the same where it had the same items.
# Runs are ordered by them, from the first.
_SCORES: dict[str, tuple[str, str, Path | None]] = {
    "task_score": ("Task", ".1%", paths.ORIGINAL_EVALUATION),
    "lm_eval": ("lm-eval", ".3f", None),
    "loss": ("Loss", ".4f", paths.ORIGINAL_EVALUATION),
    "kl": ("KL", ".4f", paths.ORIGINAL_EVALUATION),
    "worst_kl": ("Worst KL", ".4f", None),
    "similarity": ("Similarity", ".3f", paths.REFERENCES),
    "spearman": ("Spearman", ".3f", paths.CASES),
    "accuracy": ("Accuracy", ".3f", paths.CASES),
    "text_to_text_recall_at_1": ("Text@1", ".3f", paths.CASES),
    "text_to_image_recall_at_1": ("Image@1", ".3f", paths.CASES),
    "composed_recall_at_1": ("Composed@1", ".3f", paths.CASES),
}
_MARKS: dict[str, str] = {
    "~": "~ is within noise of the first row: the 95% interval of their difference includes 0.",
    "!": "! was scored with other data, another scorer or another reference than the first row.",
    "?": "? cannot be tested for noise, as DVC's cache lacks its scores. Run `dvc exp pull`.",
}


def _ranked(runs: list[Experiment]) -> tuple[list[Experiment], list[str]]:
    """Returns the runs and their scores' names. Of those that pass their gates, the best is first.

    The task's score leads, and then lm-eval's. If any ran `sft`, the loss counts too.
    """
    measured = {key for run in runs for key in run.metrics}
    if all(run.params.get("finetune.objective") != "sft" for run in runs):
        measured.discard("loss")
    scores = [key for key in _SCORES if key in measured]

    def rank(run: Experiment) -> tuple[bool, bool, list[float]]:
        signs = {key: 1 if key in ("loss", "kl", "worst_kl") else -1 for key in scores}
        values = [sign * run.metrics.get(key, sign * math.inf) for key, sign in signs.items()]
        return not run.metrics, not run.metrics.get("passed", True), values

    return sorted(runs, key=rank), scores


def rows(runs: list[Experiment]) -> list[dict[str, Any]]:
    """Returns what the table shows, for a program."""
    runs, scores = _ranked(runs)
    differing = _differing(runs)
    return [
        {
            "name": run.name,
            "revision": run.revision,
            "params": {key: run.params.get(key) for key in differing},
            "scores": {key: run.metrics[key] for key in [*scores, "size_mb"] if key in run.metrics},
            "marks": {
                key: mark
                for key in scores
                if key in run.metrics and (mark := _mark(run, runs[0], key).strip())
            },
            "passed": run.metrics.get("passed"),
            "verdict": _verdict(run),
        }
        for run in runs
    ]


def table(runs: list[Experiment]) -> str:
    """Returns the table."""
    runs, scores = _ranked(runs)
    results = [
        [_SCORES[key][0] + " ", *(_score(run, runs[0], key) for run in runs)] for key in scores
    ]
    results.append(
        ["MB", *(f"{run.metrics['size_mb']:,.1f}" if run.metrics else "" for run in runs)]
    )
    results.append(["Verdict", *map(_verdict, runs)])
    names = ["Experiment", *(_cut(run.name) for run in runs)]

    # Parameters that find no room as columns go on a line under each row.
    columns: list[list[str]] = []
    below = []
    for key, title in _differing(runs).items():
        column = [_cut(title), *(_cut(_shown(run.params, key)) for run in runs)]
        fits = max(map(len, _aligned([names, *columns, column], results).splitlines())) <= WIDTH
        if fits and len(set(column[1:])) == len({_shown(run.params, key) for run in runs}):
            columns.append(column)
        else:
            below.append(key)
    header, *body = _aligned([names, *columns], results).splitlines()
    lines = [header]
    for row, experiment in zip(body, runs, strict=True):
        more = " ".join(f"{key}={_shown(experiment.params, key)}" for key in below)
        lines += [row, *textwrap.wrap(more, WIDTH, initial_indent="    ", subsequent_indent="    ")]
    marks = {cell[-1:] for column in results[: len(scores)] for cell in column}
    legend = [text for mark, text in _MARKS.items() if mark in marks]
    return "\n".join([*lines, *[""] * bool(legend), *legend])


def _differing(runs: list[Experiment]) -> dict[str, str]:
    """Returns the parameters that differ, each with its last part as its title if that is clear."""
    every = list(dict.fromkeys(key for run in runs for key in run.params))
    # A run from before a parameter existed does not make it differ.
    differ = [k for k in every if len({_shown(o.params, k) for o in runs if k in o.params}) > 1]
    lasts = [key.rpartition(".")[2] for key in every]
    return {k: last if lasts.count(last := k.rpartition(".")[2]) == 1 else k for k in differ}


def _shown(params: dict[str, Any], key: str) -> str:
    value = params.get(key, "-")
    if isinstance(value, float):
        return f"{value:.10g}"
    return (
        value.replace("\n", " ")
        if isinstance(value, str)
        else json.dumps(value, separators=(",", ":"))
    )


def _cut(text: str) -> str:
    """Keeps the end, which tells most paths and names apart."""
    return text if len(text) <= _LONGEST_CELL else "..." + text[3 - _LONGEST_CELL :]


def _aligned(labels: list[list[str]], results: list[list[str]]) -> str:
    return pages.aligned([list(row) for row in zip(*labels, *results, strict=True)], len(labels))


def _score(run: Experiment, best: Experiment, key: str) -> str:
    if key not in run.metrics:
        return ""
    return f"{run.metrics[key]:{_SCORES[key][1]}}{_mark(run, best, key)}"


def _mark(run: Experiment, best: Experiment, key: str) -> str:
    if not (items := _SCORES[key][2]) or run is best or key not in best.metrics:
        return " "
    also = {"kl": paths.TEACHER_TEST, "task_score": paths.SCORER_PIN}
    shared = [items, also.get(key, items)]
    other_name = key == "kl" and run.metrics["kl_against"] != best.metrics["kl_against"]
    scorers = {other.params.get("task.scorer", "auto") for other in (run, best)}
    other_name |= key == "task_score" and len(scorers) > 1
    if other_name or any(run.outputs.get(str(f)) != best.outputs.get(str(f)) for f in shared):
        return "!"
    if not run.details or not best.details:
        return "?"
    if items != paths.CASES:
        if key not in best.details or key not in run.details:
            return "?"
        change = intervals.paired_change(best.details[key], run.details[key], True)
    elif key == "spearman" and "scores" not in best.details | run.details:
        return "?"
    else:  # Both had the same pairs, so either's record of their scores will do.
        change = embedding_scores.change(key, best.details, best.details | run.details)
    return " " if change["outcome"] in ("better", "worse") else "~"


def _verdict(run: Experiment) -> str:
    if run.state:
        return "crashed" if run.state == "failed" else run.state
    return {True: "passed", False: "FAILED", None: "-"}[run.metrics.get("passed")]


def main(options: list[str]) -> None:
    """Prints the table, or with `--json` its rows. Other `options` go to `dvc exp show`."""
    runs = experiments.read([option for option in options if option != "--json"])
    if "--json" in options:
        print(json.dumps(rows(runs), indent=2))
    else:
        print(table(runs) if runs else "There are no results yet. Run `dvc exp run`.")


if __name__ == "__main__":
    failures.run(lambda: main(sys.argv[1:]))
