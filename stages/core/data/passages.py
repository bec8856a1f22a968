"""Turns a source's lines and conversations into the units that are dealt, with nothing twice."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from stages.core.data.corpus import Row
from stages.core.data.row_formats import Chat, Document

# A passage is several sequences long, so that few sequences span two of them.
_PASSAGE_CHARS_PER_TOKEN = 12
# Shorter lines (headings, braces) recur by nature, and are kept wherever they do.
_SHORTEST_DUPLICATE = 32


@dataclass(frozen=True)
class Unit:
    """A passage or a conversation, which goes to one part as a whole."""

    row: Row
    family: str  # Units that share it go to one part: a passage's text, or the first prompt.
    size: int  # in characters, roughly
    where: str = ""
    repeats: bool = False  # an earlier conversation or document
    fault: str = ""  # why it has to be left out


def fingerprint(text: str) -> bytes:
    """Returns a short digest of `text` that its spacing does not change."""
    return hashlib.blake2b(" ".join(text.split()).encode(), digest_size=12).digest()


def deduplicate(
    items: Iterable[str | Chat | Document], seqlen: int, seen: set[bytes]
) -> Iterator[Unit]:
    """Yields conversations, and passages of consecutive lines. `seen` has all that came before."""
    length = seqlen * _PASSAGE_CHARS_PER_TOKEN

    def is_new(kind: str, text: str) -> bool:
        before = len(seen)
        seen.add(fingerprint(f"{kind} {text}"))
        return len(seen) > before

    def finished(passage: str) -> list[Unit]:
        new = passage.strip() and is_new("passage", passage)
        return [Unit({"text": passage}, passage, length)] if new else []

    # A line longer than a passage is cut, before a space where it has one.
    pieces = re.compile(rf".{{1,{length}}}(?=\s|\Z)|.{{{length}}}", re.DOTALL)
    passage = ""
    for item in items:
        if isinstance(item, Chat):
            messages = list(item.messages)
            while messages and messages[-1]["role"] in ("user", "system"):  # It teaches nothing.
                messages.pop()
            row = {"messages": messages} | ({"tools": item.tools} if item.tools else {})
            whole = str(messages) + str(item.tools or "")
            first = next((one["content"] for one in messages if one["role"] == "user"), whole)
            repeats = bool(messages) and not is_new("chat", whole)
            yield Unit(row, first.casefold(), len(whole), item.where, repeats, item.fault)
        elif isinstance(item, Document):
            repeats = not is_new("document", item.text)
            *early, last = [item.text] if repeats else pieces.findall(item.text.rstrip())
            yield from (Unit({"text": piece}, piece, length) for piece in early)
            yield Unit({"text": last, "ends": True}, last, len(last), item.where, repeats)
        elif len(item.strip()) < _SHORTEST_DUPLICATE or is_new("line", item):
            for piece in pieces.findall(item):
                passage += piece
                if len(passage) >= length:
                    yield from finished(passage)
                    passage = ""
    yield from finished(passage)
