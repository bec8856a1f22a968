"""Reads triplets and scored pairs of sentences, and holds some triplets out."""

import hashlib
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from stages.core.base import pins
from stages.core.data.settings import Source
from stages.core.embedding.settings import Data
from stages.core.errors import UserError
from stages.core.files import records
from stages.core.reading import cells, sources

_TRIPLETS = [("sent0", "sent1"), ("anchor", "positive"), ("query", "positive")]
_NEGATIVE = re.compile(r"(hard_?)?neg(ative)?s?(_?\d+)?")
_PAIRS = [("sentence1", "sentence2"), ("sent0", "sent1"), ("text1", "text2")]
_SCORES = ("score", "similarity", "label")
_NAME_TRIPLETS = (
    "Name the columns sent0, sent1 and hard_neg, or anchor, positive and negative. "
    "The third may be left out."
)
_NAME_PAIRS = "Give it the columns sentence1, sentence2 and score."


class Triplet(NamedTuple):
    """A sentence, one that means the same, and perhaps a hard negative."""

    anchor: str
    positive: str
    negative: str  # empty if there is none


def read(pin: pins.Pin, config: str | None = None, split: str = "train") -> Iterator[Triplet]:
    """Yields the triplets of a file, a folder or a data set on the hub: one for each negative."""
    source, note = Source(source=pin.name, config=config, split=split), cells.once(pin.name)
    for where, value in sources.named_rows(pin, source, _is_triplet, _NAME_TRIPLETS):
        if row := filled(value, where, _NAME_TRIPLETS):
            first, second = _both(row, _TRIPLETS, where, _NAME_TRIPLETS)
            columns = [name for name in row if _NEGATIVE.fullmatch(name)]
            negatives = [one for name in columns for one in _texts(row.pop(name), where) if one]
            cells.note_unused(row, (), note)
            yield from (Triplet(first, second, negative) for negative in negatives or [""])


def _texts(cell: Any, where: str) -> list[str]:
    """Returns the one text in a cell, or those of its list, which a table spells as text."""
    listed = (
        cells.parsed(cell, where) if str(cell).lstrip().startswith(("['", '["', "[]")) else None
    )
    return [
        cells.text(one, where).strip() for one in (listed if isinstance(listed, list) else [cell])
    ]


def scored_pairs(pin: pins.Pin) -> Iterator[tuple[str, str, float]]:
    """Yields two sentences and their score. A table of just those needs no header."""

    def is_known(names: set[str]) -> bool:
        return any(map(names.issuperset, _PAIRS)) and not names.isdisjoint(_SCORES)

    def unnamed(cells: list[str]) -> list[str] | None:
        return [*_PAIRS[0], _SCORES[0]] if len(cells) == 3 and _is_number(cells[2]) else None

    note = cells.once(pin.name)
    for where, value in records.read(pins.fetch(pin), is_known, _NAME_PAIRS, unnamed):
        if row := filled(value, where, _NAME_PAIRS):
            first, second = _both(row, _PAIRS, where, _NAME_PAIRS)
            score = str(next((row.pop(name) for name in _SCORES if name in row), ""))
            cells.note_unused(row, (), note)
            if not _is_number(score):
                raise UserError(f"{where}: the score, {score[:40]!r}, is no number. Mend the row.")
            yield first, second, float(score.replace(",", "."))


def filled(value: Any, where: str, advice: str) -> dict[str, Any] | None:
    """Returns the row with plain column names, or None if it is empty."""
    if not isinstance(value, dict):
        raise UserError(f"{where}: the row has no named columns. {advice}")
    row = records.fields(value, where)
    return None if all(map(cells.is_empty, row.values())) else row


def _is_triplet(names: set[str]) -> bool:
    return any(map(names.issuperset, _TRIPLETS))


def _is_number(cell: str) -> bool:
    try:
        return math.isfinite(float(cell.replace(",", ".")))
    except ValueError:
        return False


def _both(row: dict[str, Any], known: list[tuple[str, str]], where: str, advice: str) -> list[str]:
    """Takes the first known pair of columns out of `row`, and returns their texts."""
    names = next((pair for pair in known if row.keys() >= set(pair)), None)
    if names is None:
        raise UserError(f"{where}: the row has {', '.join(row)[:200]}. {advice}")
    texts = [cells.text(row.pop(name), where).strip() for name in names]
    if not all(texts):
        raise UserError(f"{where}: {names[texts.index('')]} is empty. Fill it, or delete the row.")
    return texts


def split(rows: Iterable[Triplet], data: Data) -> dict[str, list[Triplet]]:
    """Returns the train and validation parts, by `split_seed`. No held-out anchor is trained on."""

    def place(row: Triplet) -> tuple[bytes, Triplet]:
        return hashlib.sha256(f"{data.split_seed} {row.anchor}".encode()).digest(), row

    ordered = sorted(set(rows), key=place)
    validation = ordered[: data.validation_samples]
    held_out = {row.anchor for row in validation}
    train = [row for row in ordered if row.anchor not in held_out]
    if len(train) < 2:
        raise UserError(
            f"data.source has {len(ordered)} distinct rows, which leaves {len(train)} to train on "
            f"beside {data.validation_samples} held out. Add rows or lower data.validation_samples."
        )
    return {"train": train[: data.samples], "validation": validation}
