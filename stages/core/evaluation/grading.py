"""Holds replies against the expected ones. It needs no model, so a server's replies do as well."""

import inspect
import json
import numbers
import re
import runpy
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median, mode
from typing import Any, Literal

from stages.core import paths
from stages.core.data.turns import Message, dumped
from stages.core.errors import UserError, first_line
from stages.core.evaluation.reply_forms import Call, Form, Reply, json_value
from stages.core.pipeline import artifacts

INITIAL_REPLIES = "initial_replies.json"  # among scores: the replies before `finetune`
Kind = Literal["tool calls", "JSON", "short answers", "free text"]
# In bytes, of which a token has about four. If the median reply is short, those up to twice as
# long must match. Among long replies, only a word or two must.
_SHORT, _FEW_WORDS = 64, 20
_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.S)


@dataclass(frozen=True)
class Case:
    """A held-out conversation up to its last reply, and that reply."""

    messages: list[Message]
    expected: Reply
    written: str  # the same, as the template writes it
    kind: Kind


@dataclass(frozen=True)
class Grade:
    """How one reply compares with the expected one."""

    text: str  # the reply without its reasoning; its calls as a JSON list
    value: str  # spelled so that two replies that say the same are equal
    score: float  # from 0 to 1
    matches: bool
    valid: bool | None = None  # Only JSON and tool calls have these three.
    tool: bool | None = None
    fields: dict[str, bool] = field(default_factory=dict)
    values: dict[str, str] = field(default_factory=dict)  # of its own fields, as JSON
    label: str = ""  # the tools that it calls, or else `value`


Scorer = Callable[[str, str, list[Message]], float]
Measure = Callable[[list[str], list[str]], list[float]]  # of expected and given texts, in pairs


@dataclass(frozen=True)
class Task:
    """The held-out rows of a run."""

    cases: list[Case]
    form: Form
    scorer: Scorer | None = None  # the user's own

    def parse(self, number: int, given: str | Message) -> Reply:
        """Reads a reply to that case: a model's text, or the `message` of an OpenAI server."""
        case = self.cases[number]
        if isinstance(given, dict) and given.get("tool_calls"):
            calls = [_call(call) for call in given["tool_calls"]]
            is_whole = all(isinstance(call["arguments"], dict) for call in calls)
            return Reply(given.get("content") or "", calls) if is_whole else Reply(dumped(calls))
        text = given if isinstance(given, str) else given.get("content") or ""
        reply = self.form.read(text, case.expected.calls)
        # The template's own text is right even in a form that could not be derived, unless that
        # template writes only some of the calls.
        is_as_written = self.form.final(text) == self.form.final(case.written)
        is_partial = 0 < len(reply.calls) < len(case.expected.calls)
        return case.expected if case.expected.calls and is_as_written and not is_partial else reply

    def grade(self, number: int, reply: Reply, similarity: float | None = None) -> Grade:
        """Free text scores the `similarity` of its meaning to the expected reply's."""
        case, text = self.cases[number], shown(reply)
        is_fenced = bool(_FENCED.fullmatch(case.expected.content))
        value, wanted = (_value(r, case.kind, is_fenced) for r in (reply, case.expected))
        spelled = text if value is None else canonical(value)
        matches = value is not None and spelled == canonical(wanted)
        score = float(matches)
        if self.scorer:
            score = self.scorer(text, shown(case.expected), case.messages)
        elif case.kind == "free text" and not matches and not reply.calls and text:
            score = min(1.0, max(0.0, similarity or 0.0))
        if case.kind in ("short answers", "free text"):
            return Grade(text, spelled, score, matches, label=_tools(reply) or text)
        given, expected = fields(value, case.kind), fields(wanted, case.kind)
        right = {name: given.get(name) == content for name, content in expected.items()}
        tool = _tools(reply) == _tools(case.expected) if case.kind == "tool calls" else None
        unread = "(no call)" if case.kind == "tool calls" else "(no JSON)"
        label = _tools(reply) or (unread if value is None else spelled)
        return Grade(text, spelled, score, matches, value is not None, tool, right, given, label)

    def grade_all(
        self, given: Sequence[str | Message], similarities: Sequence[float | None] = ()
    ) -> list[Grade]:
        """Takes a reply to each case, and what `similarities` gave for them."""
        return [
            self.grade(n, self.parse(n, reply), similarities[n] if similarities else None)
            for n, reply in enumerate(given)
        ]

    def similarities(self, given: Sequence[str | Message], measure: Measure) -> list[float | None]:
        """Returns how near in meaning each reply of free text is. Only that calls `measure`."""
        free = [n for n, case in enumerate(self.cases) if case.kind == "free text"]
        if not free:
            return []
        expected = [self.cases[n].expected.content for n in free]
        replies = [self.parse(n, given[n]).content for n in free]
        cosines = measure(expected, replies)
        by_number = {n: round(cosine, 6) for n, cosine in zip(free, cosines, strict=True)}
        return [by_number.get(n) for n in range(len(self.cases))]

    def perfect(self) -> list[Grade]:
        """Returns the grades of the expected replies themselves."""
        plain = replace(self, scorer=None)
        return [plain.grade(number, case.expected) for number, case in enumerate(self.cases)]

    def guesses(self) -> list[str]:
        """Returns replies that ignore the prompt: each kind's commonest, or another row's text."""
        values, guessed = [grade.value for grade in self.perfect()], {}
        for kind in {case.kind for case in self.cases}:
            rows = [number for number, case in enumerate(self.cases) if case.kind == kind]
            commonest = values.index(mode(values[number] for number in rows))
            for place, number in enumerate(rows):
                other = rows[place - len(rows) // 2] if rows[1:] else number - 1
                guessed[number] = other if kind == "free text" or not rows[1:] else commonest
        return [self.cases[guessed[number]].written for number in range(len(self.cases))]


def task(requests: list[dict[str, Any]], form: Form, scorer: Scorer | None = None) -> Task:
    """Sees what kind of reply each of the stored requests expects."""
    expected = [
        Reply(form.final(reply["content"]), [_call(call) for call in reply["tool_calls"]])
        if reply.get("tool_calls")
        else form.read(reply["content"])  # Some files have their calls in the text.
        for reply in (request["reply"] for request in requests)
    ]
    plain = [r.content for r in expected if not r.calls and _value(r, "JSON", True) is None]
    counts, usual = Counter(plain), median([len(text.encode()) for text in plain] or [0])
    longest = 2 * _SHORT if usual <= _SHORT else _FEW_WORDS
    are_labels = are_few(plain)

    def kind(reply: Reply) -> Kind:
        if reply.calls or reply.content not in counts:
            return "tool calls" if reply.calls else "JSON"
        is_label = are_labels and counts[reply.content] > 1
        return (
            "short answers" if is_label or len(reply.content.encode()) <= longest else "free text"
        )

    pairs = zip(requests, expected, strict=True)
    cases = [Case(row["messages"], reply, row["written"], kind(reply)) for row, reply in pairs]
    return Task(cases, form, scorer)


def read(tokens: Path, scores: Path, scorer: Scorer | None = None) -> Task:
    """Returns the task of a run, given its tokens and the folder of any model's scores."""
    form = Form(**artifacts.read_record(scores / paths.REPLIES)["form"])
    return task(artifacts.read_record(tokens / paths.REQUESTS)["requests"], form, scorer)


def are_few(values: Sequence[str]) -> bool:
    """Whether they are labels: at least half of them occur more than once."""
    return 2 * sum(count for count in Counter(values).values() if count > 1) >= max(len(values), 1)


def shown(reply: Reply) -> str:
    """Returns its content, or its calls as a JSON list."""
    text = dumped(reply.calls) if reply.calls else reply.content
    return text.encode(errors="replace").decode()  # JSON can spell half a character.


def as_cell(text: str) -> str:
    """Returns the text with an apostrophe before it, if a spreadsheet would run it as a formula."""
    risky = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return "'" * risky + text.replace("\0", "\ufffd")


def canonical(value: Any) -> str:
    """Returns JSON with sorted keys, in which 2.0 is 2. Unlike in Python, true is not 1."""
    whole = json.loads(dumped(value), parse_float=lambda text: _whole(float(text)))
    return json.dumps(whole, ensure_ascii=False, sort_keys=True).encode(errors="replace").decode()


def fields(value: Any, kind: Kind) -> dict[str, str]:
    """Returns each field's value as JSON. In several calls or objects, it has all their values."""
    items = value if isinstance(value, list) else [value]
    values: dict[str, list[str]] = {}
    for item in items:
        record = item["arguments"] if item and kind == "tool calls" else item
        for name, content in record.items() if isinstance(record, dict) else ():
            values.setdefault(name, []).append(canonical(content))
    return {name: ", ".join(sorted(contents)) for name, contents in values.items()}


def load_scorer(name: str) -> Scorer | None:
    """Returns the function that `task.scorer` names as FILE.py:FUNCTION, or None for auto."""
    if name == "auto":
        return None
    file, _, function_name = name.rpartition(":")
    try:
        function = runpy.run_path(str(paths.locate(file))).get(function_name)
    except Exception as error:  # The user's code may raise anything.
        raise UserError(f"task.scorer: {file} cannot be run ({_told(error)}). Mend it.") from error
    if not callable(function):
        raise UserError(f"task.scorer: {file} has no function {function_name}. Define it there.")
    signature = inspect.signature(function)
    takes_messages = "messages" in signature.parameters
    try:
        signature.bind("", "", **({"messages": []} if takes_messages else {}))
    except TypeError:
        raise UserError(
            f"task.scorer: {name} takes {signature}. Make it take (reply, expected), or "
            "(reply, expected, messages)."
        ) from None

    def score(reply: str, expected: str, messages: list[Message]) -> float:
        where = f"the reply {reply[:200]!r}, where {expected[:200]!r} is expected"
        try:
            given = function(reply, expected, **({"messages": messages} if takes_messages else {}))
        except Exception as error:
            raise UserError(
                f"task.scorer: {name} raised {_told(error)} for {where}. Make it return 0 for a "
                "reply that it cannot read."
            ) from error
        given = given.item() if hasattr(given, "item") else given  # as NumPy's numbers have
        if not isinstance(given, numbers.Real) or not 0 <= float(given) <= 1:
            raise UserError(
                f"task.scorer: {name} returned {given!r} for {where}. Make it return True, False "
                "or a number from 0 to 1."
            )
        return float(given)

    return score


def _told(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


def _whole(number: float) -> float:
    return int(number) if number.is_integer() else number


def _call(call: dict[str, Any]) -> Call:
    """Takes one in OpenAI's form, whose arguments may be JSON in a text."""
    function = call.get("function") or {}
    arguments = function.get("arguments") or {}
    with suppress(ValueError):
        arguments = json_value(arguments) if isinstance(arguments, str) else arguments
    return {"name": str(function.get("name")), "arguments": arguments}


def _tools(reply: Reply) -> str:
    return ", ".join(sorted(call["name"] for call in reply.calls))


def _value(reply: Reply, kind: Kind, may_be_fenced: bool) -> Any:
    """Returns what is compared, or None if the reply is not of that kind."""
    if reply.calls or kind == "tool calls":  # The calls of one reply have no order.
        return sorted(reply.calls, key=canonical) or None if kind == "tool calls" else None
    if kind != "JSON":
        return reply.content
    fenced = _FENCED.fullmatch(reply.content) if may_be_fenced else None
    with suppress(ValueError):
        if isinstance(value := json_value(fenced[1] if fenced else reply.content), dict | list):
            return value
    return None
