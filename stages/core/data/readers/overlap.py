"""Finds held-out text in other texts, however either was cut into rows, files or lines."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

LONG_LINE = 32  # characters; shorter lines (headings, braces) recur by nature
_BOILERPLATE = 8  # A line or phrase that more texts have tells nothing.
_PHRASE_WORDS = 13
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\s\u2e80-\u9fff]+")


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
