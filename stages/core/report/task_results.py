"""Grades every model's replies to the held-out rows, and shows where the export fails."""

import csv
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.core import paths
from stages.core.evaluation import grading, task_scores
from stages.core.evaluation.grading import Grade, Task
from stages.core.pipeline import artifacts

_ROWS, _LABELS, _NAMED, _TABLES, _CHARACTERS = 30, 12, 3, 3, 60  # shown, at most


@dataclass(frozen=True)
class Graded:
    """One model's replies."""

    grades: list[Grade]
    scores: dict[str, Any]


@dataclass(frozen=True)
class Baselines:
    """The task, and what every export is held against."""

    task: Task
    notes: dict[str, Any]  # on what kind of task it is
    models: dict[str, Graded]  # the `original`, and any tuned `float` model

    def metrics_with(self, metrics: dict[str, Any], export: Graded) -> dict[str, Any]:
        """Returns an export's metrics, headed by its scores on the task."""
        others = {name: headline(model) | metrics[name] for name, model in self.models.items()}
        return export.scores | metrics | others | {"replies": self.notes}


def baselines(tokens: Path, original: Path, tuned_float: Path, scorer: str) -> Baselines | None:
    """Returns None for a run without held-out replies. `scorer` is the parameter `task.scorer`."""
    if not (original / paths.REPLIES).exists():
        return None
    task = grading.read(tokens, original, grading.load_scorer(scorer))
    similarities = artifacts.read_record(original / paths.REPLIES)["similarity_of_guesses"]
    notes = task_scores.described(task, task.grade_all(task.guesses(), similarities))
    files = {"original": original / paths.REPLIES, "float": tuned_float / paths.REPLIES}
    return Baselines(task, notes, {n: graded(task, f) for n, f in files.items() if f.exists()})


def graded(task: Task, file: Path) -> Graded:
    """Grades the replies that `replies.record` stored."""
    stored = artifacts.read_record(file)
    grades = task.grade_all(stored["replies"], stored["similarity"])
    return Graded(grades, task_scores.of_model(grades, stored["similarity"]))


def headline(model: Graded) -> dict[str, float]:
    """Returns its scores without those of the replies' parts."""
    return {name: score for name, score in model.scores.items() if name != "task"}


def write_table(file: Path, base: Baselines | None, exports: dict[str, Graded]) -> None:
    """Writes each held-out row with every model's reply and score; without any, only a header."""
    models = base.models | exports if base else {}
    header = [f"{name}_{column}" for name in models for column in ("reply", "score")]
    file.unlink(missing_ok=True)  # It may be a link into DVC's cache.
    # By the byte order mark, Excel knows the encoding.
    with file.open("w", encoding="utf-8-sig", newline="") as table:
        writer = csv.writer(table)
        writer.writerow(["row", "asked", "expected", *header])
        for number, case in enumerate(base.task.cases if base else ()):
            texts = case.messages[-1]["content"], grading.shown(case.expected)
            cells: list[object] = [number + 1, *map(grading.as_cell, texts)]
            for grade in (model.grades[number] for model in models.values()):
                cells += [grading.as_cell(grade.text), f"{grade.score:.6g}"]
            writer.writerow(cells)


def worst_rows(base: Baselines, export: Graded) -> list[dict[str, Any]]:
    """Returns some rows with each model's grade: first those that the export got most wrong."""
    models, cases = base.models | {"export": export}, base.task.cases
    order = sorted(range(len(cases)), key=lambda number: export.grades[number].score)
    return [
        {
            "asked": cases[number].messages[-1]["content"],
            "expected": grading.shown(cases[number].expected),
            "grades": {name: model.grades[number] for name, model in models.items()},
        }
        for number in order[:_ROWS]
    ]


def confusions(task: Task, export: Graded) -> list[dict[str, Any]]:
    """Returns a `sentence` and a `table` for the tools, the labels, and fields that are labels."""
    rows = list(zip(task.cases, task.perfect(), export.grades, strict=True))
    groups = {"tools": [(want.label, got.label) for _, want, got in rows if want.tool]}
    matched = [(w, g) for case, w, g in rows if case.kind in ("short answers", "JSON")]
    if grading.are_few([want.label for want, _ in matched]):
        # A scorer of the user's may accept other wordings.
        groups["labels"] = [(w.label, (w if g.score == 1 else g).label) for w, g in matched]
    else:
        for name in export.scores.get("task", {}).get("fields", ()):
            having = [(want, got) for want, got in matched if name in want.values]
            if grading.are_few([want.values[name] for want, _ in having]):
                pairs = [(w.values[name], g.values.get(name, "(missing)")) for w, g in having]
                groups[f"values of {name}"] = pairs
    return [_confusion(name, Counter(pairs)) for name, pairs in groups.items() if pairs][:_TABLES]


def _confusion(name: str, counts: Counter[tuple[str, str]]) -> dict[str, Any]:
    """Of many labels, the table has those that are confused most. Its columns have numbers."""
    wrong = [(pair, count) for pair, count in counts.most_common() if pair[0] != pair[1]]
    known = sorted({expected for expected, _ in counts})
    confused = (label for pair, _ in wrong for label in pair if label in known)
    labels = sorted(list(dict.fromkeys([*confused, *known]))[:_LABELS])
    table = [["Expected, and given", *(str(n + 1) for n in range(len(labels))), "Other"]]
    for number, label in enumerate(labels, 1):
        cells = [counts[label, given] for given in labels]
        total = sum(count for (expected, _), count in counts.items() if expected == label)
        table.append(
            [f"{number}. {_cut(label)}", *(str(n or "") for n in [*cells, total - sum(cells)])]
        )
    named = [
        f"{_cut(given)} for {_cut(expected)} in {count:,} row{'s' * (count > 1)}"
        for (expected, given), count in wrong[:_NAMED]
    ]
    sentence = f"It confused no {name}."
    if wrong:
        sentence = (
            f"It confused {name}{' most' * bool(wrong[_NAMED:])} by giving {'; '.join(named)}."
        )
    return {"sentence": sentence, "table": table}


def _cut(label: str) -> str:
    """Returns it as one short line that a terminal can show."""
    line = "".join(filter(str.isprintable, " ".join(label.split()))) or "(nothing)"
    return line if len(line) <= _CHARACTERS else f"{line[:_CHARACTERS]}…"
