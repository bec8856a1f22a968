"""Reads a model's reply, in the form in which its chat template writes replies and tool calls.

No family is named here. The template writes a few replies with stand-ins, and the text between
those stand-ins is the grammar.
"""

import ast
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stages.core.data.turns import Message

Call = dict[str, Any]  # with `name` and `arguments`
_TOOL, _KEYS, _ID = "qqtool", ("qqfirst", "qqsecond"), "qqcallid0"  # Mistral's ids have 9 letters.
_TEXTS, _NUMBERS, _THOUGHT = ("qqone", "qqtwo"), (70001, 70002), "qqthought"
_NAME = r"\s*([\w.$@-]+)"
_ATOM = re.compile(r"<[^<>\s]*>|\[[A-Z_]+\]|\w+|\S")
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": _TOOL,
            "description": "A tool.",
            "parameters": {
                "type": "object",
                "properties": {key: {"type": "string", "description": key} for key in _KEYS},
            },
        },
    }
]  # for the conversations in which the template writes the stand-ins


@dataclass(frozen=True)
class Reply:
    """What a program gets of a reply. If any of its calls cannot be read, it is all content."""

    content: str
    calls: list[Call] = field(default_factory=list)


@dataclass(frozen=True)
class Form:
    """The texts that a template writes around the parts of a reply."""

    before_content: Sequence[str] = ("</think>",)  # Whatever precedes one of these is reasoning.
    layout: str = ""  # of a call: an `object`, a name and `json`, or a name and `pairs`
    opening: str = ""  # before the first call
    # These two come after a call's last argument, and then after a call that has none.
    between: Sequence[str | None] = ()
    closing: Sequence[str] = ()
    keys: Sequence[str] = ()  # of the name and the arguments in an `object`
    after_name: str = ""
    assign: Sequence[str] = ()  # from a key to a text, and to any other value
    quote: str = ""  # that ends a text
    escapes: bool = False  # within a text
    separator: str = ""  # of pairs

    def read(self, text: str, expected: Sequence[Call] = ()) -> Reply:
        """Returns the reply. Where values have no quotes, `expected` tells which are texts."""
        text, calls = self.final(text), list[Call]()
        bare = r"(?:^|;|\n)\s*(?:<\|\w+\|>\s*)?(?=\S)"  # Llama 3 has no mark before a call.
        opening, end, start = re.compile(_literal(self.opening) or bare), 0, len(text)
        while self.layout and (opened := opening.search(text, end)):
            start = min(start, opened.start())
            try:
                end = self._calls(text, opened.end(), expected, calls)
            except (ValueError, RecursionError):
                return Reply(text)
        return Reply(text[:start].strip(), calls)

    def final(self, text: str) -> str:
        """Returns the text without its reasoning, and without the white space around it."""
        for mark in self.before_content:
            text = text.rpartition(mark)[2]
        return text.strip()

    def _calls(self, text: str, at: int, expected: Sequence[Call], calls: list[Call]) -> int:
        """Adds the calls that follow an opening, and returns where they end."""
        while True:
            if self.layout == "object":
                whole, at = _json_at(text, at)
                name, arguments = whole.get(self.keys[0]), whole.get(self.keys[1])
            elif self.layout == "json":
                # Between the two may be an id, or the same marks in another order.
                mark = _literal("".join(_ATOM.findall(self.after_name)[-1:]))
                named = _match(rf"{_NAME}[^{{]*?{mark}\s*(?={{)", text, at)
                name, (arguments, at) = named[1], _json_at(text, named.end())
            else:
                named = _match(_NAME, text, at)
                name, (arguments, at) = named[1], self._pairs(text, named.end(), expected)
            arguments = json_value(arguments) if isinstance(arguments, str) else arguments
            if not isinstance(name, str) or not isinstance(arguments, dict):
                raise ValueError("no call")
            calls.append({"name": name, "arguments": arguments})
            between, closing = self.between[not arguments], self.closing[not arguments]
            more = between is not None and re.match(rf"\s*{_literal(between)}(?=\s*\S)", text[at:])
            if not more:
                return _match(rf"\s*{_literal(closing)}", text, at).end()
            at += more.end()

    def _pairs(self, text: str, at: int, expected: Sequence[Call]) -> tuple[dict[str, Any], int]:
        assign = "|".join(map(_literal, self.assign))
        following = [rf"{_literal(self.separator)}{_NAME}\s*(?:{assign})"]
        following += [_literal(self.between[0]) + _NAME] if self.between[0] else []
        following += [_literal(self.closing[0]) or r"\Z"]
        ahead, arguments, lead = rf"(?=\s*(?:{'|'.join(following)}))", {}, self.after_name
        while pair := re.match(rf"\s*{_literal(lead)}{_NAME}\s*({assign})", text[at:]):
            key, start, lead = pair[1], at + pair.end(), self.separator
            is_text, is_other = (re.fullmatch(_literal(a), pair[2]) for a in self.assign)
            quote = self.quote if is_text else ""
            for ending in re.compile(re.escape(quote) + ahead).finditer(text, start):
                written, at = text[start : ending.start()], ending.end()
                try:
                    if is_text and is_other:
                        known = [c["arguments"][key] for c in expected if key in c["arguments"]]
                        arguments[key] = _untyped(written.strip(), known)
                    elif is_text:
                        arguments[key] = (
                            _value(quote + written + quote) if self.escapes else written
                        )
                    else:
                        arguments[key] = _value(written, self.quote)
                    break
                except ValueError:  # What seemed to end the value lies within it.
                    continue
            else:
                raise ValueError("a value has no end")
        return arguments, at


def derive(write: Callable[[Message], str | None]) -> Form:
    """Returns the form. `write` gives a reply's text without its ending, or None if it refuses."""
    plain = write({"role": "assistant", "content": _TEXTS[0]}) or ""
    thinking = {"role": "assistant", "content": _TEXTS[0], "reasoning_content": _THOUGHT}
    thought = (write(thinking) or "").partition(_THOUGHT)[2]
    marks = (text.partition(_TEXTS[0])[0].strip() for text in (thought, plain))
    form = Form(list(dict.fromkeys(filter(None, [*marks, "</think>"]))))

    def calling(values: Sequence[Any], times: int = 1) -> str:
        function = {"name": _TOOL, "arguments": dict(zip(_KEYS, values, strict=False))}
        calls = [{"id": _ID, "type": "function", "function": function}] * times
        return form.final(write({"role": "assistant", "content": "", "tool_calls": calls}) or "")

    single, double, arguments = calling(_NUMBERS), calling(_NUMBERS, 2), calling(_TEXTS)
    if not (spans := _spans(single)):
        return form
    layout, start, end = spans[0]
    between = [
        double[a[2] : b[1]] for a, b in zip(_spans(double), _spans(double)[1:], strict=False)
    ]
    joint, closing = next(iter(between), None), single[end:]
    form = replace(form, layout=layout, opening=single[:start])
    form = replace(form, between=[joint] * 2, closing=[closing] * 2)
    if layout == "object":
        whole = _json_at(single, start)[0]
        keys = [next(k for k, v in whole.items() if mark in str(v)) for mark in (_TOOL, _KEYS[0])]
        return replace(form, keys=keys)
    if layout == "json":
        return replace(form, after_name=single[start + len(_TOOL) : single.index("{", start)])
    separator, bare = _within(single, _NUMBERS[0], _KEYS[1]), calling((), 2).split(_TOOL)
    quote = _within(arguments, _TEXTS[0], _KEYS[1]).removesuffix(separator)
    return replace(
        form,
        between=[joint, bare[1] if len(bare) > 2 else None],
        closing=[closing, calling(()).partition(_TOOL)[2]],
        after_name=_within(single, _TOOL, _KEYS[0]),
        assign=[_within(arguments, _KEYS[0], _TEXTS[0]), _within(single, _KEYS[0], _NUMBERS[0])],
        quote=quote,
        escapes=bool(quote) and "\\\\" in calling(["\\"]),
        separator=separator,
    )


def json_value(text: str) -> Any:
    """Returns the value of a JSON text, or raises `ValueError`."""
    try:
        return json.loads(text, parse_constant=int)  # `int` refuses NaN, which is no JSON.
    except RecursionError as error:
        raise ValueError("nested too deeply") from error


def _spans(text: str) -> list[tuple[str, int, int]]:
    """Returns the layout of each call to the stand-in, and where it starts and ends."""
    objects = []
    for brace in re.finditer("{", text):
        try:
            objects.append((brace.start(), *_json_at(text, brace.start())))
        except ValueError:
            continue
    if whole := [("object", at, end) for at, value, end in objects if _TOOL in value.values()]:
        return whole if _KEYS[0] in text else []
    starts = [name.start() for name in re.finditer(_TOOL, text)]
    in_json = [end for _, value, end in objects if _KEYS[0] in value]
    ends = in_json or [number.end() for number in re.finditer(str(_NUMBERS[1]), text)]
    return [("json" if in_json else "pairs", *span) for span in zip(starts, ends, strict=False)]


def _within(text: str, first: object, second: object) -> str:
    return text.partition(str(first))[2].partition(str(second))[0]


def _literal(text: str) -> str:
    """Returns a pattern for the text with any white space in it, and any id or count of calls."""
    atoms = _ATOM.findall(text.replace(_ID, " 0 "))
    return r"\s*".join(r"[\w.:-]+" if atom.isdigit() else re.escape(atom) for atom in atoms)


def _match(pattern: str, text: str, at: int) -> re.Match[str]:
    if not (match := re.compile(pattern).match(text, at)):
        raise ValueError("not in the template's form")
    return match


def _json_at(text: str, at: int) -> tuple[dict[str, Any], int]:
    start = _match(r"\s*(?={)", text, at).end()
    return json.JSONDecoder(parse_constant=int).raw_decode(text, start)


def _untyped(text: str, expected: list[Any]) -> Any:
    """A server tells `7` from "7" by the tool's schema, which the expected value follows."""
    if texts := [value for value in expected if isinstance(value, str)]:
        return next((value for value in texts if value.strip() == text), text)
    try:
        return _value(text)
    except ValueError:
        return text


def _value(text: str, quote: str = "") -> Any:
    """Takes JSON, a Python literal, or JSON with bare keys and a `quote` of its own."""
    if len(quote) > 1:
        text = "".join(
            json.dumps(part) if number % 2 else re.sub(r"([\w.$@-]+)\s*:", r'"\1":', part)
            for number, part in enumerate(text.split(quote))
        )
    try:
        return json_value(text)
    except ValueError:
        try:
            return json_value(json.dumps(ast.literal_eval(text.strip())))
        except (SyntaxError, TypeError, MemoryError) as error:
            raise ValueError("no value") from error
