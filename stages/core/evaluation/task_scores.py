"""A model's scores on the user's task, and what `gates.min_task_score: auto` holds them against."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any, NamedTuple

from stages.core.evaluation import grading, intervals
from stages.core.evaluation.grading import Grade, Task

Metrics = dict[str, Any]
_KEPT = 0.9  # of the tuned float model's score
_BEYOND_GUESSING = 0.25  # of the way from always giving the commonest label to being always right
_MOST_FIELDS = 30  # Beyond these, the keys of an object are data.
# A field is held against guessing if so many rows have it, and no value has more than this share.
_LEAST_ROWS, _LOPSIDED = 10, 0.8
_FROM_THE_PROMPTS = "Check that the expected replies follow from the prompts."


class Hurdle(NamedTuple):
    """A score, the least that it may be, and what it means if it is less."""

    title: str
    value: float
    limit: float
    reason: str


def of_model(grades: list[Grade], similarities: list[float | None]) -> Metrics:
    """Returns the scores, with those of the parts of structured replies under `task`."""
    scores = _mean("task_score", [grade.score for grade in grades])
    scores |= _mean("exact_match", [grade.matches for grade in grades])
    if cosines := [cosine for cosine in similarities if cosine is not None]:
        scores |= _mean("reply_similarity", cosines)
    parts: Metrics = {
        name: _share(values)
        for name in ("valid", "tool")
        if (values := [v for grade in grades if (v := getattr(grade, name)) is not None])
    }
    if by_field := _by_name(grade.fields for grade in grades):
        parts["fields"] = {name: _share(values) for name, values in by_field.items()}
    return scores | ({"task": parts} if parts else {})


def described(task: Task, guessed: list[Grade]) -> Metrics:
    """Returns what kind of replies the task has, and what guessing scores, given its grades."""
    kinds, expected = Counter(case.kind for case in task.cases), task.perfect()
    notes: Metrics = {"count": len(expected), "scorer": "yours" if task.scorer else "auto"}
    notes["kinds"] = " and ".join(kind for kind, _ in kinds.most_common())
    notes["are_labels"] = grading.are_few([grade.value for grade in expected])
    notes["guessing"] = _share([grade.score for grade in guessed])
    if task.scorer:  # Only that function knows which parts of a reply matter.
        return notes

    def commonest(values: list[str]) -> float | None:
        share = max(Counter(values).values(), default=0) / max(len(values), 1)
        is_usual = len(values) >= max(_LEAST_ROWS, len(expected) / 2)
        return round(share, 6) if is_usual and share <= _LOPSIDED and grading.are_few(values) else 0

    by_field = _by_name(grade.values for grade in expected)
    parts = {f"fields.{name}": commonest(values) for name, values in by_field.items()}
    parts["tool"] = commonest([grade.label for grade in expected if grade.tool])
    guessable = {name: share for name, share in parts.items() if share}
    return notes | ({"guessing_of": guessable} if guessable else {})


def hurdles(metrics: Metrics) -> list[Hurdle]:
    """Returns what an export must clear: guessing, the original, and the tuned float model."""
    task, score, noise = metrics["replies"], metrics["task_score"], metrics["task_score_ci95"]
    guess, original = task["guessing"], metrics["original"]
    is_free = task["kinds"].startswith("free text") and task["scorer"] == "auto"
    guessing = "giving another row's reply" if is_free else "always giving the commonest reply"
    # Many wordings are as good as the expected one, so there the loss has to show the gain.
    margin = original["task_score_ci95"] * (-1 if is_free else 1)
    listed = [
        Hurdle(
            "Task score against guessing",
            score,
            beyond(guess) if task["are_labels"] else min(1.0, guess + noise),
            f"The replies are not clearly better than guessing: {guessing} scores {guess:.1%}. "
            + _FROM_THE_PROMPTS,
        ),
        Hurdle(
            "Task score against the original",
            score,
            max(0.0, min(1.0, original["task_score"] + margin)),
            f"The replies are {'worse' if is_free else 'not clearly better'} than the original's, "
            f"which score {original['task_score']:.1%}.",
        ),
    ]
    if tuned := metrics.get("float"):
        reason = f"Before the rounding, the replies scored {tuned['task_score']:.1%}."
        title = "Task score against the tuned float model"
        listed.append(Hurdle(title, score, _KEPT * tuned["task_score"], reason))
    # An id that is copied makes every reply another, and so hides a label that is only guessed.
    parts = [_of_part(metrics["task"], *part) for part in task.get("guessing_of", {}).items()]
    return listed + sorted(parts, key=lambda part: part.value - part.limit)[:1]


def _of_part(scores: Metrics, key: str, guess: float) -> Hurdle:
    name = key.removeprefix("fields.")
    part, score = (
        ("tool", scores[key]) if key == name else (f"field {name}", scores["fields"][name])
    )
    reason = (
        f"The {part} is not clearly better than guessed: always giving the commonest is right in "
        f"{guess:.1%} of the replies. {_FROM_THE_PROMPTS}"
    )
    return Hurdle(f"Right {part}, against guessing", score, beyond(guess), reason)


def beyond(guess: float) -> float:
    """Returns the least score on labels that is clearly better than that of guessing."""
    return guess + _BEYOND_GUESSING * (1 - guess)


def _by_name(rows: Iterable[dict[str, Any]]) -> dict[str, list[Any]]:
    """Returns the values of the commonest fields."""
    values = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            values[name].append(value)
    return dict(sorted(values.items(), key=lambda item: (-len(item[1]), item[0]))[:_MOST_FIELDS])


def _share(values: list[float]) -> float:
    return round(fmean(values), 6)


def _mean(name: str, values: list[float]) -> Metrics:
    is_share = set(values) <= {0, 1}
    reach = intervals.of_share(fmean(values), len(values)) if is_share else None
    reach = intervals.half_width(values) if reach is None else reach
    return {name: _share(values), f"{name}_ci95": round(reach, 6)}
