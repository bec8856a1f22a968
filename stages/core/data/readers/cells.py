"""Reads single cells of users' rows, and tells users what in a row is not used."""

import ast
import re
from collections.abc import Container
from contextlib import suppress
from typing import Any

from stages.core.data.readers import json_rows, plain_text
from stages.core.data.turns import Note
from stages.core.errors import UserError

_MAX_PYTHON_CHARS = 2**19  # Its parser takes up to 500 bytes for each.
_SURROGATE = re.compile("[\ud800-\udfff]")
# A string or an item's end, and the gap before a next item. Or NumPy's name for a string.
_ITEM = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[}\]]|None)(\s++(?=['"{\[N]))?|np\.str_""",
    re.DOTALL,
)


def once(origin: str) -> Note:
    """Returns a function that prints each note on `origin` the first time that it gets it."""
    said: set[str] = set()

    def note(remark: str) -> None:
        if remark not in said:
            said.add(remark)
            print(f"{origin}: {remark}")

    return note


def note_unused(
    row: dict[str, Any], used: Container[str], note: Note, kind: str = "column"
) -> None:
    """Names each filled cell of `row` whose name is not among the `used`."""
    for name, value in row.items():
        if name not in used and not is_empty(value):
            note(f"the {kind} {name[:60] or 'without a name'} is not used")


def is_empty(value: Any) -> bool:
    """Whether a cell holds nothing but white space."""
    return not value.strip() if isinstance(value, str) else value is None or value == []


def text(value: Any, where: str) -> str:
    """Returns a cell as text with Unix line ends, or refuses one that is no text."""
    if isinstance(value, list) and all(
        isinstance(p, dict) and p.get("text") is not None for p in value
    ):
        return "".join(text(part["text"], where) for part in value)  # content in typed parts
    if value is None or value != value:  # NaN is pandas' empty cell.
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise UserError(
            f"{where}: {str(value)[:60]} stands where text should. "
            "Mend the row, or choose other columns with data.column."
        )
    spelled = str(value)
    if len(spelled) > plain_text.MAX_ROW_CHARS:
        raise plain_text.too_long(where)
    if half := _SURROGATE.search(spelled):
        raise UserError(f"{where}: {half[0]!a} is half of a character. Mend or delete it.")
    return spelled.replace("\r\n", "\n").replace("\r", "\n")


def parsed(cell: Any, where: str) -> Any:
    """Returns the value that a table's cell spells in JSON or Python, or None if it spells none.

    `datasets` and pandas write an array as NumPy prints it, with no commas. Python would take its
    strings for the parts of one.
    """
    if not isinstance(cell, str):
        return cell
    with suppress(ValueError):
        return json_rows.decode(cell.strip(), where)
    if not cell.lstrip().startswith(("[", "{", "(", "'")):
        return None
    if len(cell) > _MAX_PYTHON_CHARS:
        raise UserError(
            f"{where}: a list that is not valid JSON is longer than the limit of "
            f"{_MAX_PYTHON_CHARS:,} characters. Write it as JSON, or split the row."
        )
    with_commas = _ITEM.sub(lambda item: (item[1] or "") + "," * bool(item[2]), cell)
    value = _literal(with_commas, where)
    # In an object, `pprint` does write one long string in parts.
    return _literal(cell, where) if value is None else value


def _literal(spelled: str, where: str) -> Any:
    try:
        value = ast.literal_eval(spelled.strip())
    except (RecursionError, MemoryError):
        raise plain_text.too_deep(where) from None
    except (ValueError, SyntaxError, TypeError):
        return None
    json_rows.require_shallow(value, where)
    return value
