"""Reads lists of prompts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stages.core.data.readers import cells, messages, plain_text, records, row_formats, yaml_files
from stages.core.data.turns import Note
from stages.core.errors import UserError

# In the order of preference.
_COLUMNS = ("prompts", "prompt", "questions", "question", "instruction", "text")
_CHATS = ("messages", "conversations", "conversation")
_EXPECTED = f"Name the prompts' column one of: {', '.join(_COLUMNS + _CHATS)}."


def read(path: Path, limit: int | None = None) -> list[str]:
    """Returns the first `limit` distinct prompts of a text, table, JSON or YAML file."""
    if plain_text.suffix(path) in records.STRUCTURED:
        rows, note = records.read(path, _is_known, _EXPECTED), cells.once(str(path))
        prompts: Iterator[str] = (cell for where, row in rows for cell in _of_row(row, where, note))
    elif plain_text.suffix(path) in (".yaml", ".yml"):
        prompts = _of_yaml(yaml_files.parse(yaml_files.read(path), path, yaml_files.Text), path)
    else:
        records.require_plain(path, _is_known)
        prompts = plain_text.whole_lines(path)
    distinct = list(dict.fromkeys(filter(None, (cell.strip() for cell in prompts))))
    if not distinct:
        raise UserError(f"{path} holds no prompts. Add some.")
    return distinct[:limit]


def _is_known(names: set[str]) -> bool:
    return not names.isdisjoint(_COLUMNS + _CHATS)


def _of_row(value: Any, where: str, note: Note) -> Iterator[str]:
    if isinstance(value, dict):
        row = records.fields(value, where)
        column = next((name for name in _COLUMNS + _CHATS if name in row), None)
        if column is None and row:
            raise UserError(f"{where}: the row has {', '.join(row)[:200]}. {_EXPECTED}")
        value = row.pop(column or "", None)
        if not (cells.is_empty(value) or messages.holds_turns(value)):
            asked = cells.text(value, where)
            value = row_formats.question(asked, row, where, note)
        cells.note_unused(row, (), note)
    turns = cells.parsed(value, where) if messages.holds_turns(value) else None
    if (
        turns
        and isinstance(turns[0], dict)
        and {"role", "from"} & {*records.fields(turns[0], where)}
    ):
        yield _first_question(turns, where, note)
    elif isinstance(value, list):
        yield from (cell for item in value for cell in _of_row(item, where, note))
    else:
        yield cells.text(value, where)


def _first_question(turns: list[Any], where: str, note: Note) -> str:
    try:
        conversation = messages.read(turns, where, note)
    except messages.NotTextError:
        note("conversations with images or other parts that are not text are left out")
        return ""
    if len(conversation) > 1:
        note("a prompt is one user's turn, so only the first of a conversation is used")
    return next((turn["content"] for turn in conversation if turn["role"] == "user"), "")


def _of_yaml(content: Any, path: Path) -> Iterator[str]:
    """A list of prompts, perhaps under `prompts`, and that perhaps under one more key."""
    for _ in range(2):
        if isinstance(content, dict):
            only = next(iter(content.values())) if len(content) == 1 else content
            content = _prompt_entry(content, content if isinstance(only, str) else only)
    listed = content if isinstance(content, list) else [content] * bool(content)
    for entry in listed:
        prompt = _prompt_entry(entry, entry) if isinstance(entry, dict) else entry
        if not isinstance(prompt, str):
            line = f", line {prompt.lc.line + 1}" if hasattr(prompt, "lc") else ""
            raise UserError(
                f"{path}{line}: expected one list, with a prompt after each "
                "dash. Put quotes around a prompt that holds a colon or starts with a bracket."
            )
        yield prompt


def _prompt_entry(mapping: dict[Any, Any], otherwise: Any) -> Any:
    named = {str(key).strip().casefold(): value for key, value in mapping.items()}
    return next((named[column] for column in _COLUMNS if column in named), otherwise)


def shared_prompts(first: list[str], second: list[str]) -> list[str]:
    """Returns those of `second` that are in `first` too, letter case and spacing aside."""
    known = {tuple(prompt.casefold().split()) for prompt in first}
    return [prompt for prompt in second if tuple(prompt.casefold().split()) in known]
