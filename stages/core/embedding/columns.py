"""Reads the cells that the embedding recipe's files have in common: texts, lists and relevance."""

import math
import re
from typing import Any

from stages.core.data.readers import cells, records
from stages.core.errors import UserError

RELEVANCE = ("relevance", "relevant", "is_relevant", "rel", "is_duplicate")
SCORES = ("score", "similarity", "label")
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_LIST = re.compile(r"""[\[(]\s*+(?:(?:None|null),?\s*+)*+(?:['"{\]]|np\.str_\()""")


def filled(value: Any, where: str, advice: str) -> dict[str, Any] | None:
    """Returns the row with plain column names, or None if it is empty."""
    if not isinstance(value, dict):
        raise UserError(f"{where}: the row has no named columns. {advice}")
    row = records.fields(value, where)
    return None if all(map(cells.is_empty, row.values())) else row


def texts(cell: Any, where: str) -> list[str]:
    """Returns the one text in a cell, or those of its list, without any that are empty."""
    cell = _spelled_list(cell, where) if isinstance(cell, str) else cell
    if isinstance(cell, dict) and "text" in cell:
        cell = cell["text"]
    items = cell if isinstance(cell, list | tuple) else [cell]
    items = [item.get("text", item) if isinstance(item, dict) else item for item in items]
    return list(filter(None, (cells.text(item, where).strip() for item in items)))


def text(cell: Any, column: str, where: str) -> str:
    """Returns the text in a cell that has room for only one."""
    if len(listed := texts(cell, where)) > 1:
        raise UserError(
            f"{where}: {column} holds a list of {len(listed)} texts, and takes one. "
            "Give each a row of its own."
        )
    return "".join(listed)


def _spelled_list(cell: str, where: str) -> Any:
    """Returns the list that a table's cell spells, or else the cell."""
    spelled = cell.strip()
    if not (_LIST.match(spelled) and spelled.endswith("]" if spelled[0] == "[" else ")")):
        return cell
    listed = cells.parsed(spelled, where)
    if listed is None and spelled[0] == "[":
        raise UserError(
            f"{where}: {spelled[:60]} looks like a list, but is not a whole one. Write it in JSON, "
            'as ["one text", "another"]. If it is a single text, make it the only one of the list.'
        )
    if not isinstance(listed, list | tuple):
        return cell
    is_other_json = any(isinstance(item, dict) and "text" not in item for item in listed)
    return cell if is_other_json else listed


def number(cell: Any) -> float | None:
    """Returns the finite number in a cell, which may have a decimal comma, or None."""
    try:
        value = float(str(cell).replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def take_relevance(row: dict[str, Any], columns: tuple[str, ...], where: str) -> bool:
    """Takes the first of `columns` that is filled out of `row`. False if it is 0, or less."""
    for column in columns:
        cell = row.get(column)
        if cells.is_empty(cell) or cell != cell:  # NaN is pandas' empty cell.
            continue
        grade = _TRUTHS.get(str(cell).strip().casefold(), number(cell))
        if grade is None:
            raise UserError(
                f"{where}: {column} is {str(cell)[:40]!r}. Write 0 for a wrong answer and 1 or "
                "more for a right one, or rename the column if it says something else."
            )
        del row[column]
        return grade > 0
    return True
