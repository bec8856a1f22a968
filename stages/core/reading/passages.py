"""Turns a source's lines, documents and conversations into units, and tells which are related."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from stages.core.data.corpus import Row
from stages.core.data.tokenization import cut
from stages.core.reading.row_formats import Chat, Document, Item

# A passage is several sequences long, so that few sequences span two of them.
CHARS_PER_TOKEN = 12
_LONG_LINE = 32  # Shorter ones (headings, braces) recur by nature.
_FEW = 8


@dataclass(frozen=True, eq=False)
class Unit:
    """A passage, a document or a conversation, which goes to one part as a whole."""

    kind: str  # passages, documents or conversations
    row: Row
    # What it may share with others, from the least to all of it. A text has only itself.
    outline: tuple[str, ...]
    where: str = ""
    fault: str = ""  # why it has to be left out


def prompts(row: Row) -> list[str]:
    """Returns the pieces of a row that could be a prompt: users' turns, or a text's lines."""
    if "text" in row:
        return [row["text"], *row["text"].splitlines()]
    return [turn["content"] for turn in row["messages"] if turn["role"] == "user"]


def fingerprint(text: str) -> bytes:
    """Returns a short digest of `text` that its spacing does not change."""
    return hashlib.blake2b(" ".join(text.split()).encode(), digest_size=12).digest()


def units(items: Iterable[Item], seqlen: int) -> Iterator[Unit]:
    """Yields conversations, documents, and passages of consecutive lines."""
    length, passage = seqlen * CHARS_PER_TOKEN, ""
    for item in items:
        if isinstance(item, Chat):
            yield _of_chat(item)
        elif isinstance(item, Document):
            text = item.text.rstrip()
            yield Unit("documents", {"text": text, "ends": True}, (text,), item.where)
        else:
            for piece in cut(item, length):
                if len(passage := passage + piece) >= length:
                    yield from _of_passage(passage)
                    passage = ""
    yield from _of_passage(passage)


def finer(sample: list[Unit], length: int, held_out: list[Unit]) -> Iterator[Unit]:
    """Yields the units, with passages cut to about `length`, so that each part can have some."""
    # A line that is cut no longer has the mark of the same line elsewhere.
    taken = "".join(unit.row.get("text", "") for unit in held_out)
    for unit in sample:
        if unit.kind != "passages":
            yield unit
            continue
        for piece in units(unit.row["text"].splitlines(True), max(1, length // CHARS_PER_TOKEN)):
            is_taken = any(line in taken for line in _long_lines(piece))
            yield replace(piece, fault="a held-out one has the same text" * is_taken)


def _of_passage(text: str) -> Iterator[Unit]:
    if text.strip():
        yield Unit("passages", {"text": text}, (text,), repr(text[:40]))


def _of_chat(chat: Chat) -> Unit:
    turns = list(chat.messages)
    while turns and turns[-1]["role"] in ("user", "system"):  # It teaches nothing.
        turns.pop()
    row = {"messages": turns} | ({"tools": chat.tools} if chat.tools else {})
    asked = [turn["content"].casefold() for turn in turns if turn["role"] == "user"] or [str(row)]
    system = [turn["content"] for turn in turns if turn["role"] == "system"]
    outline = asked[0], f"{system} {chat.tools}", "".join(asked[1:2]), " ".join(asked[2:]), str(row)
    fault = "" if turns else "they have no reply"
    if not "".join(asked + system).strip():
        fault = "their prompt is empty"
    return Unit("conversations", row, outline, chat.where, chat.fault or fault)


class Relations:
    """Tells what units share, leaving aside what is common in their source, such as a greeting."""

    def __init__(self, sample: list[Unit]) -> None:
        self._size = len(sample)
        self._openings = Counter(
            fingerprint(opening) for unit in sample for opening in _openings(unit)[:-1]
        )
        self._lines = Counter(line for unit in sample for line in set(_long_lines(unit)))

    def family(self, unit: Unit) -> str:
        """Returns the least of the unit's outline that few others share: mostly its first prompt.

        Only if a great many have the very same prompts do their replies tell them apart.
        """
        *openings, whole = _openings(unit)
        for opening, share in zip(openings, (0.05, 0.05, 0.05, 0.2), strict=False):
            if self._openings[fingerprint(opening)] <= max(_FEW, share * self._size):
                return opening
        return whole

    def marks(self, unit: Unit) -> set[bytes]:
        """Returns what no unit of another part may share with this one."""
        lines = _long_lines(unit)
        common = [line for line in lines if self._lines[line] > min(_FEW, self._size / 4)]
        if sum(map(len, common)) > 0.9 * len(unit.outline[-1]):  # It is a copy, not boilerplate.
            common = []
        return set(map(fingerprint, {self.family(unit), *set(lines).difference(common)}))


def _openings(unit: Unit) -> list[str]:
    return ["\0".join(unit.outline[: end + 1]) for end in range(len(unit.outline))]


def _long_lines(unit: Unit) -> list[str]:
    lines = unit.row["text"].splitlines() if unit.kind == "passages" else []
    return [line for line in map(str.strip, lines) if len(line) >= _LONG_LINE]
