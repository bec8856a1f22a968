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
_SHARD = re.compile(r"[-_ ]?\d+(-of-\d+(-[0-9a-f]+)?)?$")


def of(names: Mapping[T, Sequence[str]], split: str) -> dict[T, str | None]:
    """Returns each item's split, if it names one. Each has its names, the outermost folder's first.

    A split is a whole name, with any shard number, or a name such as chats_test that has a twin,
    chats_train or chats. It is a usual one, or `split`.
    """
    wanted = _plain(split)
    plain = {item: [_plain(name) for name in spellings] for item, spellings in names.items()}
    every = {name for spellings in plain.values() for name in spellings}
    known = {name: name for name in (*_SPELLINGS, wanted)}
    for name in (name for name in every if "train" in name.split()):
        twins = {name.replace("train", other): other for other in _SPELLINGS}
        if len(every.intersection(twins)) > 1:
            known = twins | known
    for name in every:
        for part in ("test", "validation"):
            known.setdefault(f"{part} {name}", part)
            known.setdefault(f"{name} {part}", part)
    return {
        item: wanted
        if split in names[item]
        else next(filter(None, map(known.get, spellings)), None)
        for item, spellings in plain.items()
    }


def choose(names: Mapping[T, Sequence[str]], split: str, origin: str) -> list[T]:
    """Returns the items to read for `split`. One that names none is training data, if none does."""
    wanted, splits = _plain(split), of(names, split)
    named = [item for item, its_split in splits.items() if its_split == wanted]
    others = sorted(
        {its_split for its_split in splits.values() if its_split and its_split != wanted}
    )
    unnamed = [item for item, its_split in splits.items() if not its_split]
    if named and (others or wanted != "train"):
        return named
    if not others:  # Nothing here is a split, so one that is meant for the hub changes nothing.
        return list(names)
    if unnamed and wanted == "train":
        return unnamed
    raise UserError(
        f"{origin} has no split {split}, only {', '.join(others)}. "
        "Set data.split to one of those, or name a single file."
    )


def _plain(name: str) -> str:
    """Returns `validation` for `Dev-2`."""
    words = re.findall(r"[^\W_]+", _SHARD.sub("", name.casefold()) or name)
    return " ".join(_SPLITS.get(word, word) for word in words)
