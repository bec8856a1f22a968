"""Reads the turns of a conversation, in any usual spelling, as Transformers takes them."""

import re
from typing import Any

from stages.core.data.readers import cells, json_rows, records
from stages.core.data.readers.cells import is_empty, text
from stages.core.data.turns import REASONING, Message, Note, dumped
from stages.core.errors import UserError

_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot"),
    "tool": ("tool", "function", "function_response", "tool_response", "observation", "ipython"),
    "call": ("function_call", "tool_call"),
}
_ROLES = {name: role for role, names in _SPEAKERS.items() for name in names}
_WEIGHTS = ("weight", "train", "training", "loss", "loss_mask")
_CALLS = ("tool_calls", "function_call")
_PASSED_ON = ("name", "tool_call_id")
_TURN_KEYS = ("role|from", "content|value")
_MAX_TURNS = 2000


class NotTextError(Exception):
    """A message has a part, such as an image, that a language model cannot take."""


def holds_turns(cell: Any) -> bool:
    """Whether the cell is a list of messages, perhaps spelled as text."""
    if isinstance(cell, str):
        if not re.match(r"\s*\[\s*\{", cell):
            return False
        return all(re.search(rf"""["']({key})["']\s*:""", cell, re.I) for key in _TURN_KEYS)
    return isinstance(cell, list)


def read(cell: Any, where: str, note: Note) -> list[Message]:
    """Returns the messages in a cell."""
    turns = cells.parsed(cell, where)
    if isinstance(turns, list) and len(turns) > _MAX_TURNS:
        raise UserError(
            f"{where}: the list is longer than the limit of {_MAX_TURNS:,} messages. Split it."
        )
    turns = [cells.parsed(turn, where) for turn in turns] if isinstance(turns, list) else [None]
    if not all(isinstance(turn, dict) for turn in turns):
        raise UserError(
            f"{where}: {str(cell)[:60]!r} is not a list of messages. Write it as JSON: "
            '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}].'
        )
    parsed = [
        message for turn in turns for message in _turn(records.fields(turn, where), where, note)
    ]
    return [
        message for message in parsed if message["role"] != "system" or message["content"].strip()
    ]


def context(cell: Any, where: str, note: Note) -> list[Message]:
    """Returns the messages in a cell that only leads up to a reply, so that none is learnt."""
    turns = read(cell, where, note)
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns]


def history(cell: Any, where: str, note: Note) -> list[Message]:
    """Returns the earlier turns in a cell: messages, or pairs of a question and its answer."""
    pairs = cells.parsed(cell, where)
    if isinstance(pairs, list) and all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs):
        turns = (turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True))
        cell = [{"role": role, "content": content} for role, content in turns]
    return read(cell, where, note)


def tools(cell: Any, where: str) -> list[dict[str, Any]]:
    """Returns the tools that a cell describes, each as `{"type": "function", "function": …}`."""
    functions = []
    for tool in _objects(cell, where):
        described = {key: value for key, value in tool.items() if value is not None}
        if "function" not in described:
            described = {"function": {k: v for k, v in described.items() if k != "type"}}
        functions.append({"type": "function"} | described)
    return functions


def _turn(turn: dict[str, Any], where: str, note: Note) -> list[Message]:
    speaker, said = ("role", "content") if turn.get("role") is not None else ("from", "value")
    calls = [call for key in _CALLS for call in _objects(turn.get(key), where)]
    if turn.get(speaker) is None or not (said in turn or calls):
        raise UserError(
            f"{where}: a message has {records.column_list(turn) or 'nothing'}. "
            "It needs role and content, or from and value."
        )
    if (role := _ROLES.get(str(turn[speaker]).strip().casefold())) is None:
        raise UserError(
            f"{where}: {str(turn[speaker])[:60]!r} is not a known role. "
            "Use system, user, assistant or tool."
        )
    used = (speaker, said, *REASONING, *_WEIGHTS, *_CALLS, *_PASSED_ON)
    cells.note_unused(turn, used, note, "messages' field")

    content, results = turn.get(said), []
    thoughts = list(dict.fromkeys(text(turn.get(key), where) for key in REASONING))
    if role == "call":
        role, content, calls = "assistant", "", _objects(content, where)
    elif role == "tool":
        content = _result(content, where)
    elif isinstance(content, list) and all(isinstance(part, dict) for part in content):
        parts, content = content, ""
        for part in parts:
            if (kind := part.get("type")) in REASONING:
                thoughts.append(text(part.get(kind) or part.get("text"), where))
            elif kind == "tool_use":
                calls.append(part)
            elif kind == "tool_result":
                result = {"role": "tool", "content": _result(part.get("content"), where)}
                results.append(result | _filled(tool_call_id=part.get("tool_use_id")))
            elif part.get("text") is not None:
                content += text(part["text"], where)
            else:
                raise NotTextError
    message: Message = {"role": role, "content": text(content, where)}
    message |= _filled(**{key: text(turn.get(key), where) for key in _PASSED_ON})
    if role == "assistant":
        message |= _filled(
            reasoning_content="\n\n".join(filter(str.strip, thoughts)),
            tool_calls=[_call(call, where) for call in calls],
        )
        message |= {} if _is_learnt(turn, where, note) else {"weight": 0}
    return results if results and is_empty(content) else [*results, message]


def _filled(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if not is_empty(value)}


def _is_learnt(turn: dict[str, Any], where: str, note: Note) -> bool:
    for key in (name for name in _WEIGHTS if not is_empty(turn.get(name))):
        spelled = str(turn[key]).strip().casefold()
        try:
            weight = float({"true": "1", "false": "0"}.get(spelled, spelled))
        except ValueError:
            weight = -1
        if not weight >= 0:
            raise UserError(f"{where}: a reply's {key} is {spelled[:40]!r}. Write 0 or 1.")
        if weight == 0:
            return False
        if weight != 1:
            note(f"a reply's {key} counts as 1 unless it is 0")
    return True


def _result(content: Any, where: str) -> str:
    """Returns a tool's result as text. It may be any JSON value."""
    parts = isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content)
    if isinstance(content, dict | list | bool) and not parts:
        return dumped(json_rows.with_numbers(content))
    return text(content, where)


def _call(call: dict[str, Any], where: str) -> dict[str, Any]:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    if is_empty(function.get("name")):
        raise UserError(f"{where}: a tool call has no name. Give it name and arguments.")
    keys = ("arguments", "parameters", "input")
    given: Any = next((function[key] for key in keys if not is_empty(function.get(key))), {})
    arguments = cells.parsed(given, where)
    arguments = json_rows.with_numbers(arguments) if isinstance(arguments, dict) else given
    named = {"name": text(function["name"], where), "arguments": arguments}
    return _filled(id=text(call.get("id"), where)) | {"type": "function", "function": named}


def _objects(cell: Any, where: str) -> list[dict[str, Any]]:
    """Returns the one or several JSON objects in a cell."""
    if is_empty(cell):
        return []
    value = cells.parsed(cell, where)
    objects = [cells.parsed(item, where) for item in value] if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in objects):
        raise UserError(
            f"{where}: {str(cell)[:60]!r} stands where tools or their calls should. "
            'Write them as JSON: [{"name": "...", ...}].'
        )
    return list(json_rows.with_numbers(objects))
