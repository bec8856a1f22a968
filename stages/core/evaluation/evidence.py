"""Whether the gates' scores rest on enough rows and prompts to pass a model."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from stages.core.evaluation import intervals, task_scores

_LEAST_ROWS = 10
_ENOUGH_PROMPTS = 48  # The `auto` limits allow for the noise of so many: see docs/evaluation.md.
_ON_TEST_DATA = {"max_kl", "min_top1", "max_loss_increase", "min_gain_kept"}


class Shortage(NamedTuple):
    """Something of which a run has too few."""

    parameter: str
    items: str
    present: int
    needed: int
    advice: str


def shortages(
    limits: dict[str, float], metrics: dict[str, Any], is_copy: bool, must_beat_guessing: bool
) -> list[Shortage]:
    """Returns what is lacking. `limits` has the gates that are on and have their scores."""
    lacking: list[Shortage] = []
    if limits.keys() & {"min_task_score", "min_exact_match"}:
        lacking += _of_replies(metrics, must_beat_guessing)
    # A copy that is held to the built-in test text has thousands of tokens behind its verdict.
    if limits.keys() & _ON_TEST_DATA and not (is_copy and "max_worst_kl" in limits) and not lacking:
        lacking += _of_rows("held-out sequences", metrics.get("test_sequences", 0), _LEAST_ROWS)
    return [*lacking, *_of_prompts(limits, metrics)]


def _of_replies(metrics: dict[str, Any], must_beat_guessing: bool) -> Iterator[Shortage]:
    task, score, needed = metrics["replies"], metrics["task_score"], _LEAST_ROWS
    count, guessing = task["count"], task["guessing"] * (must_beat_guessing and task["are_labels"])
    if guessing == 1 and count >= needed:
        advice = (
            "Every held-out row expects the same reply, so guessing gets them all right. Put rows "
            "with other replies in data.test, or set gates.min_task_score to a number."
        )
        yield Shortage("data.test", "distinct held-out replies", 1, 2, advice)
    if score >= task_scores.beyond(guessing) > guessing > 0:
        needed = max(needed, intervals.count_to_tell(score, guessing))
    yield from _of_rows("held-out replies", count, needed)


def _of_rows(items: str, count: int, needed: int) -> Iterator[Shortage]:
    if count < needed:
        advice = (
            f"The evidence is too thin: this result needs {needed:,} {items}, and has {count:,}. "
            f"Name a file with {needed:,} rows or more in data.test, or give data.source about "
            f"{math.ceil(needed / max(count, 1))} times as many rows, with data.test_samples at "
            f"{needed:,} or more."
        )
        yield Shortage("data.test_samples", items, count, needed, advice)


def _of_prompts(limits: dict[str, float], metrics: dict[str, Any]) -> Iterator[Shortage]:
    """On fewer prompts than are enough, a score's whole interval must be within its limit."""
    if (count := metrics.get("prompts", 0)) >= _ENOUGH_PROMPTS:
        return
    doubtful = []
    if "min_similarity" in limits:
        lowest = max(-1, metrics["similarity"] - metrics["similarity_ci95"])
        doubtful += ["gates.min_similarity"] * (lowest < limits["min_similarity"])
    if "max_runaway" in limits:
        highest = min(1, metrics["runaway"] + metrics.get("runaway_ci95", 1))
        doubtful += ["gates.max_runaway"] * (highest > limits["max_runaway"])
    if doubtful:
        advice = (
            f"The evidence is too thin for {' and '.join(doubtful)}: this result needs "
            f"{_ENOUGH_PROMPTS} prompts, and has {count}. Set wwb.samples to {_ENOUGH_PROMPTS} or "
            "more, and see that wwb.prompts holds as many."
        )
        yield Shortage("wwb.samples", "prompts", count, _ENOUGH_PROMPTS, advice)
