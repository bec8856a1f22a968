"""Recognises what a row holds: text, or a conversation in one of its usual sets of columns."""

import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from stages.core.data.readers import cells, headers, messages, records
from stages.core.data.readers.cells import is_empty, text
from stages.core.data.settings import Source
from stages.core.data.turns import REASONING, Message, Note, dumped
from stages.core.errors import UserError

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
_CONTEXTS = ("context", "contexts", "passage", "paragraph", "document", "article", "story")
_CHOICES = re.compile(r"(answer_)?(choice|option)s?(_?[a-e\d])?|mc\d_targets|endings|[a-e]")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_VERDICTS = ("label", "weight", "train", "correct", "is_correct", "accepted")
# Columns that only describe a text. Any other may be what the model should learn to say of it.
_ABOUT_THE_TEXT = re.compile(
    r"|(.*_)?(id|idx|index|url|source|date|timestamp|path|count)|unnamed.*|column_\d+|__.*"
    r"|title|author|meta|metadata|file|filename|license|weight"
)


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


Item = str | Chat | Document  # A string is a line, with its end.


class Reader:
    """Reads the rows of one source, under its `format` and `column`."""

    def __init__(self, source: Source, documents: bool, on_hub: bool, note: Note) -> None:
        self.documents, self.on_hub, self.note = documents, on_hub, note
        columns = (source.column,) if isinstance(source.column, str) else source.column
        self.formats = {"named": tuple(map(headers.plain_name, columns))}
        if self.formats["named"] == FORMATS["text"]:
            self.formats = {
                form: needed
                for form, needed in (FORMATS | _VARIANTS).items()
                if source.format in ("auto", form.partition("/")[0])
            }
        listed = "; ".join(" and ".join(needed) for needed in self.formats.values())
        self.expected = f"Expected: {listed}. data.format and data.column choose other columns."

    def knows(self, names: Collection[str]) -> bool:
        """Whether these columns fit a format."""
        return bool(self._fitting(names))

    def items(self, value: Any, where: str) -> Iterator[Item]:
        """Yields the row's conversation, its document, or the lines of its text."""
        content: str | Chat
        try:
            if isinstance(value, dict):
                content = self._of_row(value, where)
            elif isinstance(value, list):
                content = Chat(messages.read(value, where, self.note), where)
            else:
                content = text(value, where)
        except messages.NotTextError:
            content = Chat([], where, fault="they hold images or other parts that are not text")
        if isinstance(content, Chat):
            yield content
        elif self.documents and content.strip():
            yield Document(content, where)
        elif content and not self.documents:
            yield from io.StringIO(content.removesuffix("\n") + "\n")

    def _fitting(self, names: Collection[str]) -> list[str]:
        return [
            form for form, needed in self.formats.items() if all(name in names for name in needed)
        ]

    def _of_row(self, value: dict[Any, Any], where: str) -> str | Chat:
        row = records.fields(value, where)
        filled = {name for name, cell in row.items() if not is_empty(cell)}
        if filled and not self.knows(row):
            raise UserError(f"{where}: the row has {records.column_list(value)}. {self.expected}")
        forms = [form for form in self._fitting(row) if filled.intersection(self.formats[form])]
        if self.on_hub and len(self._fitting(row)) > 1:  # Its text is the conversation, rendered.
            forms = [form for form in forms if form != "text"] or forms
        form, *others = [form for form in forms if form not in _VARIANTS] or forms[:1] or [""]
        if others:
            alike = " or as ".join([form, *others])
            raise UserError(f"{where}: the row can be read as {alike}. Set data.format to one.")
        values = [row.pop(name) for name in self.formats.get(form, ())]
        is_text = form == "text" or (
            form == "named" and len(values) == 1 and not messages.holds_turns(values[0])
        )
        if verdict := _rejection(row, form, is_text):
            return Chat([], where, fault=f"their {verdict} says not to learn them")
        content: str | Chat = ""
        if is_text:
            content = text(values[0], where)
            if self.documents and len(self.formats) > 1:
                _refuse_labels(row, where)
        elif values:
            content = _conversation(form, values, row, where, self.note)
        cells.note_unused(row, (), self.note)
        return content


def _rejection(rest: dict[str, Any], form: str, is_text: bool) -> str | None:
    """Returns the column that marks the row as one not to learn. A label may also be a class."""
    for name in ("weight", "train") if is_text else _VERDICTS:
        said = str(rest.get(name)).strip().casefold()
        is_zero = re.fullmatch(r"0([.,]0*)?", said) and (name != "label" or form == "prompt")
        if is_zero or said == "false" or (said == "no" and name != "label"):
            return name
        if said in ("true", "1", "1.0"):
            del rest[name]
    return None


def _refuse_labels(rest: dict[str, Any], where: str) -> None:
    for name, cell in rest.items():
        if not (is_empty(cell) or _ABOUT_THE_TEXT.fullmatch(name)):
            raise UserError(
                f"{where}: the row has {name[:60]} beside its text. To learn that as the reply, "
                f"set data.column to [text, {name[:60]}]. To learn the text alone, set "
                "data.format to text."
            )


def _conversation(
    form: str, values: list[Any], rest: dict[str, Any], where: str, note: Note
) -> Chat:
    """`values` are the cells of the format's columns. What is used of the `rest` is taken out."""
    if _take(rest, *_MEDIA) is not None:
        raise messages.NotTextError
    choices = [name for name in rest if _CHOICES.fullmatch(name) and not is_empty(rest[name])]
    if choices and len(values) > 1 and form != "named":
        raise UserError(
            f"{where}: the model would not see the column {choices[0]}. Write the choices into "
            "the question, and the answer as it should be given. To do without them, name the "
            "two columns in data.column."
        )
    system = values.pop(0) if len(values) == 3 else _take(rest, "system", "system_prompt")
    turns = [] if is_empty(told := _take(rest, "history")) else messages.history(told, where, note)
    if len(values) == 1:
        turns += messages.read(values[0], where, note)
    else:
        if messages.holds_turns(values[0]):
            turns += messages.context(values[0], where, note)
        else:
            turns += question(text(values[0], where), rest, where, note)
        if messages.holds_turns(values[1]):
            turns += messages.read(values[1], where, note)
        else:
            reply = {"role": "assistant", "content": text(values[1], where)}
            thought = text(_take(rest, *REASONING), where)
            turns.append(reply | ({"reasoning_content": thought} if thought else {}))
    if not is_empty(system) and not any(turn["role"] == "system" for turn in turns):
        turns.insert(0, {"role": "system", "content": text(system, where)})
    elif not is_empty(system) and text(system, where) != turns[0]["content"]:
        note("the system column is not used where the messages have a system message")
    return Chat(turns, where, messages.tools(_take(rest, "tools", "functions"), where))


def question(asked: str, rest: dict[str, Any], where: str, note: Note) -> list[Message]:
    """Returns the turns up to a question, with the context and input taken out of `rest`."""
    parts, earlier = [], []
    while (context := _take(rest, *_CONTEXTS)) is not None:
        if isinstance(context, list) and all(isinstance(piece, str) for piece in context):
            parts += context
        elif messages.holds_turns(context):
            earlier += messages.context(context, where, note)
        else:
            parts.append(dumped(context) if isinstance(context, dict) else context)
    parts += [asked, _take(rest, "input")]
    content = "\n\n".join(filter(str.strip, (text(part, where) for part in parts))) or asked
    return [*earlier, {"role": "user", "content": content}]


def _take(row: dict[str, Any], *names: str) -> Any:
    """Removes the first of these cells that is filled, and returns it."""
    return next((row.pop(name) for name in names if not is_empty(row.get(name))), None)
