"""Reads JSON and JSON Lines row by row, so that a huge file is never in memory whole."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import ijson

from stages.core.data.readers import plain_text
from stages.core.errors import UserError, first_line


class _Number(str):
    """A number that keeps its spelling, as it would in a CSV file."""


# pandas writes NaN for an empty cell.
_DECODER = json.JSONDecoder(parse_int=_Number, parse_float=_Number, parse_constant=lambda _: None)
_TEXT = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_TEXT_OR_NAN = re.compile(f"({_TEXT.pattern})|NaN")


def rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields the place and value of each item of the file's list, or of each value in the file."""
    first = next(filter(None, map(str.strip, plain_text.lines(path))), "")
    is_lines = not first or (first[0] == "{" and first.removesuffix(",").endswith("}"))
    return _of_lines(path) if is_lines else _of_stream(path)


def _of_lines(path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(plain_text.whole_lines(path), 1):
        if row := line.strip().removesuffix(","):
            where = f"{path}, line {number}"
            try:
                yield where, decode(row, where)
            except json.JSONDecodeError as error:
                raise _invalid(where, error.msg.removesuffix(" at")) from error


def decode(text: str, where: str) -> Any:
    """Returns the value that `text` spells, within the limits, or raises `JSONDecodeError`."""
    limit = plain_text.MAX_ROW_VALUES
    if len(text) > limit and sum(map(_TEXT.sub("", text).count, ",[{")) > limit:
        raise plain_text.too_many(where)
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise plain_text.too_deep(where) from None
    require_shallow(value, where)
    return value


def _of_stream(path: Path) -> Iterator[tuple[str, Any]]:
    """Its rows may span lines, or share one."""
    row, where, listed = ijson.ObjectBuilder(), f"{path}, line 1", False
    begun = values = 0
    for line, position, events in _events(path):
        for event, value in events:
            if not row.containers:
                where, begun, values = f"{path}, line {line}", position, 0
                if event == ("end_array" if listed else "start_array"):
                    listed = not listed
                    continue
            row.event(event, _Number(value) if event == "number" else value)
            if (values := values + (event != "map_key")) > plain_text.MAX_ROW_VALUES:
                raise plain_text.too_many(where)
            if len(row.containers) > plain_text.MAX_DEPTH:
                raise plain_text.too_deep(where)
            if not row.containers:
                yield where, row.value
        if position - begun > plain_text.MAX_ROW_CHARS:
            raise plain_text.too_long(where)


def _events(path: Path) -> Iterator[tuple[int, int, list[tuple[str, Any]]]]:
    """Yields, for each piece of the file, its line, the characters so far and what it holds."""
    events, line, position, starts_line = ijson.sendable_list(), 0, 0, True
    # The backend in C would turn half of a character into a question mark.
    parser = ijson.get_backend("python").basic_parse_coro(events, multiple_values=True)
    try:
        for piece in plain_text.ended_lines(path):
            line += starts_line
            if starts_line and "NaN" in piece:
                piece = _TEXT_OR_NAN.sub(lambda match: match[1] or "null", piece)
            parser.send(piece.encode())
            yield line, (position := position + len(piece)), events
            events.clear()
            starts_line = piece.endswith("\n")
        parser.close()
    except (ijson.JSONError, ValueError) as error:
        raise _invalid(f"{path}, line {line}", first_line(error).split(" at ")[0]) from error
    finally:
        with suppress(ijson.JSONError):  # A reader may stop before the end.
            parser.close()


def _invalid(where: str, cause: str) -> UserError:
    return UserError(f"{where}: not valid JSON ({cause}). Mend or delete that row.")


def with_numbers(value: Any) -> Any:
    """Returns a value that was read here with its numbers as numbers, as a tool needs them."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item) for item in value]
    return json.loads(value) if isinstance(value, _Number) else value


def require_shallow(value: Any, where: str, room: int = plain_text.MAX_DEPTH) -> None:
    """Refuses a value that is nested too deeply."""
    if isinstance(value, dict | list):
        if not room:
            raise plain_text.too_deep(where)
        for item in value.values() if isinstance(value, dict) else value:
            require_shallow(item, where, room - 1)
