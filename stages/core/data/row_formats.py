"""Recognises what a row holds: text, or a conversation in one of its usual spellings."""

import ast
import re
from dataclasses import dataclass
from typing import Any

from stages.core.base.errors import UserError, UserText
from stages.core.files import csv_rows, json_rows, plain_text, records

Message = dict[str, str]  # role and content

FORMATS = {
    "text": ("text",),
    "messages": ("messages",),
    "conversations": ("conversations",),
    "question": ("question", "response"),
    "instruction": ("instruction", "output"),
    "prompt": ("prompt", "completion"),
}
_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot"),
    "tool": ("tool", "function", "function_call", "observation"),
}
_ROLES = {name: role for role, names in _SPEAKERS.items() for name in names}
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Chat:
    """A conversation, and its place in the source."""

    messages: list[Message]
    where: str


def allowed_formats(form: str, column: str | tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    """Returns the columns that a row may have, by format, under `data.format` and `data.column`."""
    named = tuple(
        csv_rows.plain_name(name) for name in ((column,) if isinstance(column, str) else column)
    )
    if named != FORMATS["text"]:
        return {"named": named}
    return FORMATS if form == "auto" else {form: FORMATS[form]}


def expected(allowed: dict[str, tuple[str, ...]]) -> UserText:
    """Returns the advice for a row that has none of these formats."""
    listed = "; ".join(" and ".join(columns) for columns in allowed.values())
    return f"Expected: {listed}. data.format and data.column choose other columns."


def matching_formats(row: dict[str, Any], allowed: dict[str, tuple[str, ...]]) -> list[str]:
    """Returns the formats whose columns the row has."""
    return [form for form, columns in allowed.items() if all(name in row for name in columns)]


def recognise(value: Any, allowed: dict[str, tuple[str, ...]], where: str) -> str | Chat:
    """Returns the row's text or conversation. An empty row gives empty text."""
    if not isinstance(value, dict):
        return (
            Chat(_messages(value, where), where) if isinstance(value, list) else text(value, where)
        )
    row = records.fields(value, where)
    if all(map(is_empty, row.values())):
        return ""
    if not (forms := matching_formats(row, allowed)):
        raise UserError(f"{where}: the row has {records.column_list(value)}. {expected(allowed)}")
    filled = [form for form in forms if not all(is_empty(row[name]) for name in allowed[form])]
    if len(filled) > 1:
        raise UserError(
            f"{where}: the row can be read as {' or as '.join(filled)}. Set data.format to one."
        )
    if not filled:
        return ""
    form = filled[0]
    cells = [row[name] for name in allowed[form]]
    if len(cells) == 1 and (form == "text" or (form == "named" and not _holds_turns(cells[0]))):
        return text(cells[0], where)

    system = cells.pop(0) if len(cells) == 3 else row.get("system") or row.get("system_prompt")
    if form == "instruction" and not is_empty(row.get("input")):
        cells[0] = f"{text(cells[0], where)}\n\n{text(row['input'], where)}"
    if len(cells) == 1:
        messages = _messages(cells[0], where)
    else:
        messages = _turns("user", cells[0], where) + _turns("assistant", cells[1], where)
    if not is_empty(system) and not any(one["role"] == "system" for one in messages):
        messages.insert(0, {"role": "system", "content": text(system, where)})
    return Chat(messages, where)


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
    found = str(value)
    if len(found) > plain_text.MAX_ROW_CHARS:
        raise plain_text.too_long(where)
    if half := _SURROGATE.search(found):
        raise UserError(f"{where}: {half[0]!a} is half of a character. Mend or delete it.")
    return found.replace("\r\n", "\n").replace("\r", "\n")


def _holds_turns(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(re.match(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']""", cell, re.I))
    return isinstance(cell, list)


def _turns(role: str, cell: Any, where: str) -> list[Message]:
    if isinstance(cell, list):
        return _messages(cell, where)
    return [{"role": role, "content": text(cell, where)}]


def _messages(cell: Any, where: str) -> list[Message]:
    turns = _parsed(cell, where) if isinstance(cell, str) else cell
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise UserError(
            f"{where}: {str(cell)[:60]!r} is not a list of messages. Write it as JSON: "
            '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}].'
        )
    messages = [_message(records.fields(turn, where), where) for turn in turns]
    return [one for one in messages if one["role"] != "system" or one["content"].strip()]


def _parsed(cell: str, where: str) -> Any:
    """A table's cell holds JSON, or Python's spelling if pandas wrote it."""
    for parse in (json_rows.DECODER.decode, ast.literal_eval):
        try:
            value = parse(cell.strip())
        except (RecursionError, MemoryError):
            raise plain_text.too_deep(where) from None
        except (ValueError, SyntaxError, TypeError):
            continue
        json_rows.require_shallow(value, where)
        return value
    return None


def _message(turn: dict[str, Any], where: str) -> Message:
    if turn.get("tool_calls") or turn.get("function_call"):
        return {"role": "tool", "content": ""}
    for speaker, content in [("role", "content"), ("from", "value")]:
        if turn.get(speaker) is not None and content in turn:
            if (role := _ROLES.get(str(turn[speaker]).strip().casefold())) is None:
                raise UserError(
                    f"{where}: {str(turn[speaker])[:60]!r} is not a known role. "
                    "Use system, user or assistant."
                )
            return {"role": role, "content": text(turn[content], where)}
    raise UserError(
        f"{where}: a message has {records.column_list(turn) or 'nothing'}. "
        "It needs role and content, or from and value."
    )
