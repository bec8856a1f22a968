"""The verdict of `quantmill replay`, for a terminal and for a program."""

import re
from dataclasses import asdict, dataclass
from os.path import commonprefix
from statistics import fmean
from typing import Any

# A runtime's own arithmetic tips a near tie now and then, so two rows may be lost by default,
# within these shares of all.
_ROWS, _LEAST, _MOST = 2, 0.02, 0.1
_WIDTH, _LEAD = 200, 60  # characters shown of a text, and of those before two replies part
_MEASURES = {"task_score": "The task score", "similarity": "The similarity to the original model"}


@dataclass(frozen=True)
class Row:
    """One request, with the reply that the pipeline scored and the one that the server gave."""

    asked: str
    expected: str
    scored: str
    served: str
    scored_score: float
    served_score: float
    differs: bool
    error: str | None = None  # with which the server refused it


@dataclass(frozen=True)
class Replayed:
    """A server's replies, beside those of one entry of `export.formats`."""

    url: str
    model: str
    entry: str
    measure: str  # the name of a metric
    rows: list[Row]
    notes: list[str]
    max_drop: float | None = None

    @property
    def scores(self) -> tuple[float, float]:
        """The entry's mean score, and the server's."""
        return fmean(r.scored_score for r in self.rows), fmean(r.served_score for r in self.rows)

    @property
    def allowed(self) -> float:
        """How much less the server may score."""
        usual = min(max(_ROWS / len(self.rows), _LEAST), _MOST)
        return usual if self.max_drop is None else self.max_drop

    @property
    def passed(self) -> bool:
        """Whether it has answered every request, and scores within what is allowed."""
        scored, served = self.scores
        is_near = round(scored - served - self.allowed, 9) <= 0
        return is_near and not any(row.error for row in self.rows)


def notes(prompt_tokens: list[tuple[int | None, int]], unparsed: int) -> list[str]:
    """Takes each prompt's tokens as served and as scored, and the replies with calls as text."""
    remarks = []
    if other := [
        (served, scored) for served, scored in prompt_tokens if served not in (None, 0, scored)
    ]:
        remarks.append(
            f"The server counts other tokens in {len(other)} of the prompts, such as {other[0][0]} "
            f"where {other[0][1]} were scored. Check that it uses the export's own chat template, "
            "and that its context holds the prompts."
        )
    if unparsed:
        remarks.append(
            f"The server left the calls of {unparsed} replies as text, so a client finds no "
            "tool_calls in them. Start it with a tool parser, as docs/deploying.md shows."
        )
    return remarks


def record(result: Replayed) -> dict[str, Any]:
    """Returns the verdict, with the whole of each reply that differs."""
    scored, served = result.scores
    return {
        "passed": result.passed,
        **{name: getattr(result, name) for name in ("url", "model", "entry", "measure", "notes")},
        "scored": round(scored, 6),
        "served": round(served, 6),
        "max_drop": round(result.allowed, 6),
        "rows": len(result.rows),
        "differing": [{"row": number} | asdict(row) for number, row in _differing(result)],
    }


def text(result: Replayed) -> str:
    """Returns the replies that differ, and then the verdict."""
    (scored, served), differing = result.scores, _differing(result)
    summary = [
        f"{_line(result.model)} at {result.url} was asked {len(result.rows)} times. "
        f"{len(differing)} of its replies differ{'s' * (len(differing) == 1)} from those that "
        f"were scored for {result.entry}.",
        f"{_MEASURES[result.measure]} is {served:.3f} as served, and was {scored:.3f}.",
        *result.notes,
    ]
    if result.passed:
        verdict = f"PASSED: the server loses no more than {result.allowed:.3f}."
    elif refused := sum(bool(row.error) for row in result.rows):
        verdict = f"FAILED: the server refused {refused} of the requests. Its reasons are above."
    else:
        verdict = (
            f"FAILED: the server loses {scored - served:.3f}, and --max-drop is "
            f"{result.allowed:.3f}. Check that it has this run's {result.entry} export, and no "
            "template or penalty of its own."
        )
    return "\n\n".join([*(_listed(*pair) for pair in differing), "\n".join(summary), verdict])


def _differing(result: Replayed) -> list[tuple[int, Row]]:
    """Those that lose the most come last, next to the verdict."""
    rows = [(number, row) for number, row in enumerate(result.rows, 1) if row.differs]
    return sorted(rows, key=lambda pair: pair[1].scored_score - pair[1].served_score)


def _listed(number: int, row: Row) -> str:
    same = len(commonprefix([row.scored, row.served]))
    start = same - _LEAD if same > _WIDTH - _LEAD else 0
    served = f"refused with {row.error}" if row.error else row.served
    return "\n".join(
        [
            f"Row {number}: {_line(row.asked)}",
            f"  expected       {_line(row.expected)}",
            f"  scored  {row.scored_score:5.2f}  {_line(row.scored, start)}",
            f"  served  {row.served_score:5.2f}  {_line(served, start)}",
        ]
    )


def _line(content: str, start: int = 0) -> str:
    """Returns a part of the text on one line, with nothing that a terminal would obey."""
    part = re.sub(
        r"[\x00-\x1f\x7f-\x9f]", lambda sign: ascii(sign[0])[1:-1], content[start : start + _WIDTH]
    )
    return "…" * bool(start) + part + "…" * (len(content) > start + _WIDTH)
