"""Reads JSON and JSON Lines row by row, so that a huge file is never in memory whole."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stages.core.errors import UserError
from stages.core.files import plain_text


class _Number(str):
    """A number that keeps its spelling, as it would in a CSV file."""


# pandas writes NaN for an empty cell.
DECODER = json.JSONDecoder(parse_int=_Number, parse_float=_Number, parse_constant=lambda _: None)
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_BUFFER_CHARS = 2**16


def rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields the place and value of each item of the file's list, or of each value in the file."""
    pieces = plain_text.lines(path)
    text, at, line, list_line = "", 0, 1, 0

    def read_more() -> bool:
        nonlocal text, at
        held = [text[at:]]
        wanted = max(_BUFFER_CHARS, len(held[0]))
        while wanted > 0 and (piece := next(pieces, None)) is not None:
            held.append(piece)
            wanted -= len(piece)
        text, at = "".join(held), 0
        return len(held) > 1

    while True:
        start = next(_BETWEEN_ROWS.finditer(text, at)).end()
        line, at = line + text.count("\n", at, start), start
        where = f"{path}, line {line}"
        if at == len(text):
            if not read_more():
                break
        elif text[at] == ("]" if list_line else "["):
            at, list_line = at + 1, 0 if list_line else line
        else:
            try:
                value, end = DECODER.raw_decode(text, at)
            except RecursionError:
                raise plain_text.too_deep(where) from None
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or len(text) - error.pos < 16
                faulty = line + text.count("\n", at, min(error.pos, len(text.rstrip())))
                if cut_short and len(text) - at > plain_text.MAX_ROW_CHARS:
                    raise plain_text.too_long(where) from error
                if cut_short and read_more():
                    continue
                raise UserError(
                    f"{path}, line {faulty}: not valid JSON ({error.msg.removesuffix(' at')}) in "
                    f"the row that starts on line {line}. Mend or delete that row."
                ) from error
            if end - at > plain_text.MAX_ROW_CHARS:
                raise plain_text.too_long(where)
            require_shallow(value, where)
            yield where, value
            line, at = line + text.count("\n", at, end), end
    if list_line:
        raise UserError(
            f"{path} is truncated: the list from line {list_line} never ends. Copy it again."
        )


def with_numbers(value: Any) -> Any:
    """Returns a value that `DECODER` gave with its numbers as numbers, as a tool needs them."""
    if isinstance(value, dict):
        return {key: with_numbers(one) for key, one in value.items()}
    if isinstance(value, list):
        return [with_numbers(one) for one in value]
    return json.loads(value) if isinstance(value, _Number) else value


def require_shallow(value: Any, where: str) -> None:
    """Refuses a value that is nested too deeply."""
    level = [value]
    for _ in range(plain_text.MAX_DEPTH + 1):
        inside = (
            one.values() if isinstance(one, dict) else one
            for one in level
            if isinstance(one, dict | list)
        )
        if not (level := [item for items in inside for item in items]):
            return
    raise plain_text.too_deep(where)
