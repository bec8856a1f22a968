"""Recognises what a row holds: text, or a conversation in one of its usual sets of columns."""

from dataclasses import dataclass, field
from typing import Any

from stages.core.data import cells, messages
from stages.core.data.cells import Note, is_empty, text
from stages.core.data.turns import REASONING, Message, dumped
from stages.core.errors import UserError
from stages.core.files import headers, records

FORMATS = {
    "text": ("text",),
    "messages": ("messages",),
    "conversations": ("conversations",),
    "question": ("question", "response"),
    "instruction": ("instruction", "output"),
    "prompt": ("prompt", "completion"),
}
# Other columns for the format before the slash. They count only in a row that fits none above.
_VARIANTS = {
    "messages/conversation": ("conversation",),
    "question/answer": ("question", "answer"),
    "instruction/response": ("instruction", "response"),
    "prompt/response": ("prompt", "response"),
    "prompt/answer": ("prompt", "answer"),
}
_CONTEXTS = ("context", "contexts")


@dataclass(frozen=True)
class Chat:
    """A conversation, and its place in the source."""

    messages: list[Message]
    where: str
    tools: list[dict[str, Any]] = field(default_factory=list)
    fault: str = ""  # why it has to be left out


@dataclass(frozen=True)
class Document:
    """A text that has a beginning and an end, and its place in the source."""

    text: str
    where: str


def allowed_formats(form: str, column: str | tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    """Returns the columns that a row may have, by format, under `data.format` and `data.column`."""
    named = tuple(
        headers.plain_name(name) for name in ((column,) if isinstance(column, str) else column)
    )
    if named != FORMATS["text"]:
        return {"named": named}
    known = (FORMATS | _VARIANTS).items()
    return {name: columns for name, columns in known if form in ("auto", name.partition("/")[0])}


def expected(allowed: dict[str, tuple[str, ...]]) -> str:
    """Returns the advice for a row that has none of these formats."""
    listed = "; ".join(" and ".join(columns) for columns in allowed.values())
    return f"Expected: {listed}. data.format and data.column choose other columns."


def matching_formats(row: dict[str, Any], allowed: dict[str, tuple[str, ...]]) -> list[str]:
    """Returns the formats whose columns the row has."""
    return [form for form, columns in allowed.items() if all(name in row for name in columns)]


def recognise(
    value: Any, allowed: dict[str, tuple[str, ...]], where: str, note: Note = lambda _: None
) -> str | Chat:
    """Returns the row's text or conversation. An empty row gives empty text."""
    try:
        if isinstance(value, dict):
            return _of_row(value, allowed, where, note)
        if isinstance(value, list):
            return Chat(messages.read(value, where, note), where)
    except messages.NotTextError:
        return Chat([], where, fault="they hold images or other parts that are not text")
    return text(value, where)


def _of_row(
    value: dict[Any, Any], allowed: dict[str, tuple[str, ...]], where: str, note: Note
) -> str | Chat:
    row = records.fields(value, where)
    if all(map(is_empty, row.values())):
        return ""
    if not (forms := matching_formats(row, allowed)):
        raise UserError(f"{where}: the row has {records.column_list(value)}. {expected(allowed)}")
    filled = [form for form in forms if not all(is_empty(row[name]) for name in allowed[form])]
    filled = [form for form in filled if form not in _VARIANTS] or filled[:1]
    if len(filled) > 1:
        raise UserError(
            f"{where}: the row can be read as {' or as '.join(filled)}. Set data.format to one."
        )
    found: str | Chat = ""
    if filled:
        form, columns = filled[0], allowed[filled[0]]
        own = [row[name] for name in columns]
        row = {name: cell for name, cell in row.items() if name not in columns}
        if form == "text" or (
            form == "named" and len(own) == 1 and not messages.holds_turns(own[0])
        ):
            found = text(own[0], where)
        else:
            found = _conversation(form, own, row, where, note)
    cells.note_unused(row, (), note)
    return found


def _conversation(form: str, own: list[Any], rest: dict[str, Any], where: str, note: Note) -> Chat:
    """`own` are the cells of the format's columns. What is used of the `rest` is taken out."""
    system = own.pop(0) if len(own) == 3 else _take(rest, "system", "system_prompt")
    turns = [] if is_empty(told := _take(rest, "history")) else messages.history(told, where, note)
    if len(own) == 1:
        turns += messages.read(own[0], where, note)
    else:
        if isinstance(own[0], list):
            turns += messages.read(own[0], where, note)
        else:
            turns += question(
                text(own[0], where), rest, where, note, form.startswith("instruction")
            )
        if isinstance(own[1], list):
            turns += messages.read(own[1], where, note)
        else:
            reply = {"role": "assistant", "content": text(own[1], where)}
            thought = text(_take(rest, *REASONING), where)
            turns.append(reply | ({"reasoning_content": thought} if thought else {}))
    if not is_empty(system) and not any(one["role"] == "system" for one in turns):
        turns.insert(0, {"role": "system", "content": text(system, where)})
    elif not is_empty(system) and text(system, where) != turns[0]["content"]:
        note("the system column is not used where the messages have a system message")
    return Chat(turns, where, messages.tools(_take(rest, "tools", "functions"), where))


def question(
    asked: str, rest: dict[str, Any], where: str, note: Note, has_input: bool
) -> list[Message]:
    """Returns the turns up to a question, with the context and input taken out of `rest`."""
    context, earlier = _take(rest, *_CONTEXTS), []
    if isinstance(context, list) and all(isinstance(one, str) for one in context):
        context = "\n\n".join(context)
    elif messages.holds_turns(context):
        context, earlier = None, messages.read(context, where, note)
    elif isinstance(context, dict):
        context = dumped(context)
    after = _take(rest, "input") if has_input else None
    parts = [text(context, where), asked, text(after, where)]
    content = "\n\n".join(one for one in parts if one.strip()) or asked
    return [*earlier, {"role": "user", "content": content}]


def _take(row: dict[str, Any], *names: str) -> Any:
    """Removes the first of these cells that is filled, and returns it."""
    return next((row.pop(name) for name in names if not is_empty(row.get(name))), None)
