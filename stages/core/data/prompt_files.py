"""Reads lists of prompts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from stages.core.base.errors import UserError, UserText
from stages.core.data import row_formats
from stages.core.files import plain_text, records, yaml_nodes

# In the order of preference.
_COLUMNS = ("prompts", "prompt", "questions", "question", "instruction", "text")
_EXPECTED: UserText = f"Name the prompts' column one of: {', '.join(_COLUMNS)}."


def read(path: Path, limit: int | None = None) -> list[str]:
    """Returns the first `limit` distinct prompts of a text, table, JSON or YAML file."""
    if plain_text.suffix(path) in records.STRUCTURED:
        found = records.read(path, lambda names: bool(names.intersection(_COLUMNS)), _EXPECTED)
        cells: Iterator[str] = (cell for where, row in found for cell in _of_row(row, where))
    elif plain_text.suffix(path) in (".yaml", ".yml"):
        cells = _of_node(yaml_nodes.compose(yaml_nodes.read(path), str(path)), str(path))
    else:
        cells = plain_text.whole_lines(path)
    distinct = list(dict.fromkeys(filter(None, (cell.strip() for cell in cells))))
    if not distinct:
        raise UserError(f"{path} holds no prompts. Add some.")
    return distinct[:limit]


def _of_row(value: Any, where: str) -> Iterator[str]:
    if isinstance(value, dict):
        row = records.fields(value, where)
        column = next((name for name in _COLUMNS if name in row), None)
        if column is None and row:
            raise UserError(f"{where}: the row has {', '.join(row)[:200]}. {_EXPECTED}")
        value = row.get(column or "")
        if column == "instruction" and not row_formats.is_empty(row.get("input")):
            value = f"{row_formats.text(value, where)}\n\n{row_formats.text(row['input'], where)}"
    if isinstance(value, list):
        yield from (cell for one in value for cell in _of_row(one, where))
    else:
        yield row_formats.text(value, where)


def _of_node(node: yaml.Node | None, origin: str, listed: bool = False) -> Iterator[str]:
    """A list of prompts, perhaps under `prompts`, and that perhaps under one more key."""
    if isinstance(node, yaml.SequenceNode) and not listed:
        yield from (cell for item in node.value for cell in _of_node(item, origin, listed=True))
    elif isinstance(node, yaml.ScalarNode) and listed:
        yield node.value
    elif node is not None:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        inside = {key.value.strip().casefold(): value for key, value in pairs}
        if column := next((name for name in _COLUMNS if name in inside), None):
            yield from _of_node(inside[column], origin, isinstance(inside[column], yaml.ScalarNode))
        elif len(inside) == 1 and not listed:
            yield from _of_node(pairs[0][1], origin)
        else:
            raise UserError(
                f"{yaml_nodes.where(origin, node)}: expected one list, with a prompt after each "
                "dash. Put quotes around a prompt that holds a colon or starts with a bracket."
            )


def shared_prompts(first: list[str], second: list[str]) -> list[str]:
    """Returns those of `second` that are in `first` too, letter case and spacing aside."""
    known = {tuple(prompt.casefold().split()) for prompt in first}
    return [prompt for prompt in second if tuple(prompt.casefold().split()) in known]
