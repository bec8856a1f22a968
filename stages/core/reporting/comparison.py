"""`quantmill compare`: the experiments side by side, the best first, in 100 columns."""

import json
import math
import sys
import textwrap
from typing import Any

from stages.core import paths
from stages.core.errors import UserError
from stages.core.reporting import experiments
from stages.core.reporting.experiments import Experiment
from stages.core.scoring import intervals

WIDTH = 100
_LONGEST_CELL = 24
_GAP = "  "
# Each score's title, its form, and the output that is the same where it had the same items.
_SCORES = {
    "loss": ("Loss", ".4f", paths.ORIGINAL_EVALUATION),
    "kl": ("KL", ".4f", paths.ORIGINAL_EVALUATION),
    "similarity": ("Similarity", ".3f", paths.REFERENCES),
}
_MARKS: dict[str, str] = {
    "~": "~ is within noise of the first row: the 95% interval of their difference includes 0.",
    "!": "! was scored on other data or against another model than the first row.",
    "?": "? cannot be tested for noise, as DVC's cache lacks its scores. Run `dvc exp pull`.",
}


def table(found: list[Experiment]) -> str:
    """Returns the table. Runs that pass their gates come first, and among them the lowest KL.

    If any ran `sft`, the loss is shown, and orders them.
    """
    sft = any(one.params.get("finetune.objective") == "sft" for one in found)
    scores = [key for key in _SCORES if sft or key != "loss"]

    def rank(one: Experiment) -> tuple[bool, bool, float]:
        failed = not one.metrics.get("passed", True)
        return not one.metrics, failed, one.metrics.get(scores[0], math.inf)

    found = sorted(found, key=rank)
    results = [
        [_SCORES[key][0] + " ", *(_score(one, found[0], key) for one in found)] for key in scores
    ]
    results.append(
        ["MB", *(f"{one.metrics['size_mb']:,.1f}" if one.metrics else "" for one in found)]
    )
    results.append(["Verdict", *map(_verdict, found)])
    names = ["Experiment", *(_cut(one.name) for one in found)]

    # Parameters that find no room as columns go on a line under each row.
    columns: list[list[str]] = []
    below = []
    for key, title in _differing(found).items():
        column = [_cut(title), *(_cut(_shown(one.params, key)) for one in found)]
        fits = _width([names, *columns, column, *results]) <= WIDTH
        if fits and len(set(column[1:])) == len({_shown(one.params, key) for one in found}):
            columns.append(column)
        else:
            below.append(key)
    every, lines = [names, *columns, *results], []
    for row, one in enumerate([None, *found]):
        sides = [str.ljust] * (1 + len(columns)) + [str.rjust] * len(results)
        cells = [side(c[row], max(map(len, c))) for side, c in zip(sides, every, strict=True)]
        lines.append(_GAP.join(cells))
        more = " ".join(f"{key}={_shown(one.params, key)}" for key in below) if one else ""
        lines += textwrap.wrap(more, WIDTH, initial_indent="    ", subsequent_indent="    ")
    marks = {cell[-1:] for column in results[: len(scores)] for cell in column}
    legend = [text for mark, text in _MARKS.items() if mark in marks]
    return "\n".join([*lines, *[""] * bool(legend), *legend])


def _differing(found: list[Experiment]) -> dict[str, str]:
    """Returns the parameters that differ, each with its last part as its title if that is clear."""
    every = list(dict.fromkeys(key for one in found for key in one.params))
    # A run from before a parameter existed does not make it differ.
    differ = [k for k in every if len({_shown(o.params, k) for o in found if k in o.params}) > 1]
    lasts = [key.rpartition(".")[2] for key in every]
    return {k: last if lasts.count(last := k.rpartition(".")[2]) == 1 else k for k in differ}


def _shown(params: dict[str, Any], key: str) -> str:
    value = params.get(key, "-")
    if isinstance(value, float):
        return f"{value:.10g}"
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _cut(text: str) -> str:
    """Keeps the end, which tells most paths and names apart."""
    return text if len(text) <= _LONGEST_CELL else "..." + text[3 - _LONGEST_CELL :]


def _width(columns: list[list[str]]) -> int:
    return sum(max(map(len, one)) + len(_GAP) for one in columns) - len(_GAP)


def _score(one: Experiment, best: Experiment, key: str) -> str:
    if key not in one.metrics:
        return ""
    _, form, items = _SCORES[key]
    mark = " "
    same_reference = key != "kl" or one.metrics["kl_against"] == best.metrics["kl_against"]
    if not same_reference or one.outputs.get(str(items)) != best.outputs.get(str(items)):
        mark = "!"
    elif one is not best and one.details and best.details:
        change = intervals.paired_change(best.details[key], one.details[key], True)
        mark = " " if change["outcome"] in ("better", "worse") else "~"
    elif one is not best:
        mark = "?"
    return f"{one.metrics[key]:{form}}{mark}"


def _verdict(one: Experiment) -> str:
    if one.state:
        return "crashed" if one.state == "failed" else one.state
    return {True: "passed", False: "FAILED", None: "-"}[one.metrics.get("passed")]


def main(options: list[str]) -> None:
    """Prints the table. `options` are those of `dvc exp show`."""
    try:
        found = experiments.read(options)
    except UserError as error:
        sys.exit(f"error: {error}")
    print(table(found) if found else "There are no results yet. Run `dvc exp run`.")


if __name__ == "__main__":
    main(sys.argv[1:])
