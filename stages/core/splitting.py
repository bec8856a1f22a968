"""Deals text or prompts into train, validation and test parts that share nothing.

The held-out parts are dealt first, in an order that only the content and `data.split_seed` decide.
So they stay put when `seed` or `data.samples` changes.
"""

import hashlib
import itertools
import random
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from stages.core.errors import UserError
from stages.core.schema import Data

T = TypeVar("T")
# A passage is several sequences long, so that few sequences span two of them.
_PASSAGE_CHARS_PER_TOKEN = 12
# Only this much of a source is held in memory and shuffled.
_POOL_CHARS = 2**26
# Shorter lines (headings, braces) recur by nature, and are kept wherever they do.
_SHORTEST_DUPLICATE = 32


def sizes(data: Data) -> dict[str, int]:
    """Sequences in each part, in the order of dealing."""
    return {"test": data.test_samples, "validation": data.validation_samples, "train": data.samples}


def split_text(
    lines: Iterable[str], count_tokens: Callable[[str], int], data: Data, seed: int
) -> dict[str, list[str]]:
    """Passages for each part, with enough tokens for its sequences."""
    length = data.seqlen * _PASSAGE_CHARS_PER_TOKEN
    stream = _passages(lines, length)
    pool = iter(_by_hash(itertools.islice(stream, _POOL_CHARS // length), data.split_seed))
    parts: dict[str, list[str]] = {}
    found = 0
    for part, samples in sizes(data).items():
        if part == "train":
            pool = itertools.chain(_shuffled(list(pool), seed), stream)
        parts[part], tokens = [], 0
        while tokens < samples * data.seqlen:
            passage = next(pool, None)
            if passage is None:
                room = tokens // data.seqlen if part == "train" else 0
                raise UserError(
                    f"data.source has too little distinct text: its {found + tokens:,} tokens give "
                    f"{room} training sequences of {data.seqlen} tokens after the held-out parts, "
                    f"and data.samples is {data.samples}. Add text, or lower data.samples, "
                    "data.seqlen, data.validation_samples or data.test_samples."
                )
            parts[part].append(passage)
            tokens += count_tokens(passage)
        found += tokens
    return parts


def split_prompts(prompts: list[str], data: Data, seed: int) -> dict[str, list[str]]:
    """Prompts for each part. Training prompts recur if there are too few, for new answers."""
    held_out = data.test_samples + data.validation_samples
    if len(prompts) <= held_out:
        raise UserError(
            f"data.prompts has {len(prompts)} usable prompts, and the held-out parts alone take "
            f"{held_out}. Add prompts, raise data.seqlen if prompts were too long for it, "
            "or lower data.validation_samples and data.test_samples."
        )
    order = _by_hash(prompts, data.split_seed)
    rest = _shuffled(order[held_out:], seed)
    return {
        "test": order[: data.test_samples],
        "validation": order[data.test_samples : held_out],
        "train": list(itertools.islice(itertools.cycle(rest), data.samples)),
    }


def blend(first: list[T], second: list[T]) -> list[T]:
    """Both lists, spread so evenly that any beginning holds them in their proportion."""
    placed = [
        ((i + 0.5) / len(part), one) for part in (first, second) for i, one in enumerate(part)
    ]
    return [one for _, one in sorted(placed, key=lambda pair: pair[0])]


def _by_hash(texts: Iterable[str], seed: int) -> list[str]:
    return sorted(texts, key=lambda text: _fingerprint(f"{seed} {text}"))


def _shuffled(texts: list[str], seed: int) -> list[str]:
    return random.Random(seed).sample(texts, len(texts))


def _fingerprint(text: str) -> bytes:
    return hashlib.blake2b(" ".join(text.split()).encode(), digest_size=12).digest()


def _passages(lines: Iterable[str], length: int) -> Iterator[str]:
    """Runs of consecutive lines of `length` characters or more, with nothing in them twice."""
    seen: set[tuple[str, bytes]] = set()

    def is_new(kind: str, text: str) -> bool:
        before = len(seen)
        seen.add((kind, _fingerprint(text)))
        return len(seen) > before

    # A line longer than a passage is cut, before a space where it has one.
    pieces = re.compile(rf".{{1,{length}}}(?=\s|\Z)|.{{{length}}}", re.DOTALL)
    passage = ""
    for line in lines:
        if len(line.strip()) >= _SHORTEST_DUPLICATE and not is_new("line", line):
            continue
        for piece in pieces.findall(line):
            passage += piece
            if len(passage) >= length:
                if passage.strip() and is_new("passage", passage):
                    yield passage
                passage = ""
    if passage.strip() and is_new("passage", passage):
        yield passage
