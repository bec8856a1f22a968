"""Tells from their names which of a data set's files or sheets belong to a split."""

import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

from stages.core.errors import UserError

T = TypeVar("T")
_SPELLINGS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLITS = {word: split for split, words in _SPELLINGS.items() for word in words}


def choose(names: Mapping[T, Sequence[str]], split: str, origin: str) -> list[T]:
    """Returns the items to read for `split`. Each has its names, the outermost folder's first.

    An item that names no split is training data, unless the others are divided into splits.
    """
    wanted = _words(split)
    splits = {item: _split_of(own, wanted) for item, own in names.items()}
    named = [item for item, found in splits.items() if found == wanted]
    others = sorted({found.strip() for found in splits.values() if found and found != wanted})
    unnamed = [item for item, found in splits.items() if not found]
    if named and (others or wanted != " train "):
        return named
    if not others:  # Nothing here is a split, so one that is meant for the hub changes nothing.
        return list(names)
    if unnamed and wanted == " train ":
        return unnamed
    raise UserError(
        f"{origin} has no split {split}, only {', '.join(others)}. "
        "Set data.split to one of those, or name a single file."
    )


def _split_of(names: Sequence[str], wanted: str) -> str | None:
    for words in map(_words, names):
        if wanted in words:
            return wanted
        if known := [word for word in words.split() if word in _SPELLINGS]:
            return f" {known[0]} "
    return None


def _words(name: str) -> str:
    """Returns ` validation 2 ` for `Dev-2`."""
    words = re.findall(r"[^\W\d_]+|\d+", name.casefold())
    return f" {' '.join(_SPLITS.get(word, word) for word in words)} "
