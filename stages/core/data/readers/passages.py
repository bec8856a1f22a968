"""Turns a source's lines, documents and conversations into units, and tells which are related."""

import hashlib
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from stages.core.data.corpus import Row
from stages.core.data.readers.row_formats import Chat, Document, Item
from stages.core.data.tokenization import cut

# A passage is several sequences long, so that few sequences span two of them.
CHARS_PER_TOKEN = 12
_FEW = 8
_MOST_BRANCHES = 16
LONG_LINE = 32  # characters; shorter lines (headings, braces) recur by nature
_BOILERPLATE = 8  # A line or phrase that more texts have tells nothing.
_PHRASE_WORDS = 13
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\s\u2e80-\u9fff]+")


@dataclass(frozen=True, eq=False, slots=True)
class Unit:
    """A passage, a document or a conversation, which goes to one part as a whole."""

    kind: str  # passages, documents or conversations
    row: Row
    whole: str  # all that it holds
    # A digest of its first prompt, then of that with its system prompt, and with each later prompt.
    openings: tuple[bytes, ...] = ()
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
    """Yields conversations, documents, and passages of consecutive lines.

    A line's own hash says whether a passage ends with it, so new lines move no distant cut.
    """
    length, passage = seqlen * CHARS_PER_TOKEN, ""
    for item in items:
        if isinstance(item, Chat):
            yield _of_chat(item)
        elif isinstance(item, Document):
            text = item.text.rstrip()
            yield Unit("documents", {"text": text, "ends": True}, text, where=item.where)
        else:
            for piece in cut(item, length):
                if len(passage) + len(piece) >= 2 * length:
                    yield from _of_passage(passage)
                    passage = ""
                passage += piece
                draw = zlib.crc32(piece.encode()) / 2**32
                if len(passage) >= length / 2 and draw < len(piece) / (length / 2):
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
        yield Unit("passages", {"text": text}, text, where=repr(text[:40]))


def _of_chat(chat: Chat) -> Unit:
    turns = list(chat.messages)
    while turns and turns[-1]["role"] in ("user", "system"):  # It teaches nothing.
        turns.pop()
    row = {"messages": turns} | ({"tools": chat.tools} if chat.tools else {})
    asked = [turn["content"].casefold() for turn in turns if turn["role"] == "user"] or [str(row)]
    system = [turn["content"] for turn in turns if turn["role"] == "system"]
    openings = [fingerprint(asked[0])]
    for step in (f"{system} {chat.tools}", *asked[1:]):
        openings.append(fingerprint(f"{openings[-1].hex()} {step}"))
    fault = "" if turns else "they have no reply"
    if not "".join(asked + system).strip():
        fault = "their prompt is empty"
    return Unit("conversations", row, str(row), tuple(openings), chat.where, chat.fault or fault)


class Relations:
    """Tells what units share, leaving aside what is common in their source, such as a greeting."""

    def __init__(self, sample: list[Unit]) -> None:
        self._size = len(sample)
        # An opening with more branches than this is a greeting or a choice from a menu.
        self._most_branches = max(_FEW, min(_MOST_BRANCHES, self._size // 50))
        self._replies = Counter(unit.openings[-1] for unit in sample if unit.openings)
        continued = {opening for unit in sample for opening in unit.openings[:-1]}
        ends = {unit.openings for unit in sample if not continued.issuperset(unit.openings[-1:])}
        self._branches = Counter(opening for openings in ends for opening in openings)
        self._lines = Counter(line for unit in sample for line in set(_long_lines(unit)))

    def family(self, unit: Unit) -> bytes:
        """Returns what a conversation shares with its other branches: mostly its first prompt.

        Where many go on from there, later prompts tell them apart, and at last their replies.
        """
        if unit.openings and self._replies[unit.openings[-1]] <= self._most_branches:
            rare = (key for key in unit.openings if self._branches[key] <= self._most_branches)
            return next(rare, unit.openings[-1])
        return fingerprint(unit.whole)

    def marks(self, unit: Unit) -> set[bytes]:
        """Returns what no unit of another part may share with this one."""
        lines = _long_lines(unit)
        common = [line for line in lines if self._lines[line] > min(_FEW, self._size / 4)]
        if sum(map(len, common)) > 0.9 * len(unit.whole):  # It is a copy, not boilerplate.
            common = []
        return {self.family(unit), *map(fingerprint, {unit.whole, *lines}.difference(common))}


def _long_lines(unit: Unit) -> list[str]:
    lines = unit.row["text"].splitlines() if unit.kind == "passages" else []
    return [line for line in map(str.strip, lines) if len(line) >= LONG_LINE]


def with_held_out_text(texts: Sequence[str], held_out: Iterable[str]) -> list[bool]:
    """Returns for each text whether it repeats some of the held-out ones.

    It does if it shares a long line or thirteen words in a row with them, boilerplate aside, or
    if either is wholly within the other.
    """
    held_lines, held_telling, held_phrases = set[int](), set[int](), set[int]()
    for lines, telling, phrases in map(_features, held_out):
        held_lines |= lines
        held_telling |= telling
        held_phrases |= phrases
    if not held_lines:
        return [False] * len(texts)
    matches, counts = [], Counter[int]()
    for lines, telling, phrases in map(_features, texts):
        shared_lines = (telling & held_lines) | (lines & held_telling)
        shared_phrases = phrases & held_phrases
        is_copy = bool(lines) and (lines <= held_lines or set() < phrases == shared_phrases)
        matches.append((is_copy, shared_lines, shared_phrases))
        counts.update(shared_lines | shared_phrases)
    most = max(1, min(_BOILERPLATE, len(texts) // 4))
    rare = {feature for feature, count in counts.items() if count <= most}
    # Within boilerplate, a name that two form letters share makes rare phrases too.
    return [
        is_copy
        or bool(lines & rare)
        or len(phrases & rare) > (0 if phrases <= rare else 2 * _PHRASE_WORDS)
        for is_copy, lines, phrases in matches
    ]


def _features(text: str) -> tuple[set[int], set[int], set[int]]:
    """Returns the hashes of its lines, of those that tell it from other texts, and of phrases."""
    lines = [" ".join(line.split()) for line in text.splitlines() if line.strip()]
    words = _WORD.findall(text)
    phrases = set(map(hash, zip(*(words[n:] for n in range(_PHRASE_WORDS)), strict=False)))
    telling = [line for line in lines if len(line) >= LONG_LINE]
    if not telling and len(words) <= 3 * _PHRASE_WORDS:  # It is too short to match by phrases.
        telling = lines
    return set(map(hash, lines)), set(map(hash, telling)), phrases
