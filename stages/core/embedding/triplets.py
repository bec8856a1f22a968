"""Reads triplets and scored pairs of sentences."""

import re
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from stages.core.data.readers import cells, records, sources
from stages.core.data.settings import Source
from stages.core.embedding import columns
from stages.core.errors import UserError
from stages.core.pipeline import pins

_TRIPLETS = [("sent0", "sent1"), *product(("anchor", "query"), ("positive", "positives", "pos"))]
_NEGATIVE = re.compile(r"(hard_?)?neg(ative)?s?(_?\d+)?")
_PAIRS = [("sentence1", "sentence2"), ("sent0", "sent1"), ("text1", "text2")]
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
    """Yields the triplets of a file, a folder or a data set on the hub.

    A row gives one for each of its positives with each of its negatives.
    """
    source, note = Source(source=pin.name, config=config, split=split), cells.once(pin.name)
    for where, value in sources.named_rows(pin, source, _is_triplet, _NAME_TRIPLETS):
        if not (row := columns.filled(value, where, _NAME_TRIPLETS)):
            continue
        first, second = _names(row, _TRIPLETS, where, _NAME_TRIPLETS)
        anchor = columns.text(row.pop(first), first, where)
        positives = columns.texts(row.pop(second), where)
        names = [name for name in row if _NEGATIVE.fullmatch(name)]
        negatives = [text for name in names for text in columns.texts(row.pop(name), where)]
        if not columns.take_relevance(row, columns.RELEVANCE, where):
            note("rows whose positive is marked as not relevant are left out")
            continue
        for name in columns.SCORES if not negatives else ():
            if columns.number(row.get(name)) == 0:  # In NLI, the label 0 means that it follows.
                raise UserError(
                    f"{where}: {name} is 0, so {second} may be a wrong answer. If it is, rename "
                    f"{name} to relevance, which leaves such rows out. If not, delete that column."
                )
        cells.note_unused(row, (), note)
        yield from (Triplet(anchor, *texts) for texts in product(positives, negatives or [""]))


def scored_pairs(pin: pins.Pin) -> Iterator[tuple[str, str, float]]:
    """Yields two sentences and their score. A table of just those needs no header."""

    def is_known(names: set[str]) -> bool:
        return any(map(names.issuperset, _PAIRS)) and not names.isdisjoint(columns.SCORES)

    def unnamed(row: list[str]) -> list[str] | None:
        fits = len(row) == 3 and columns.number(row[2]) is not None
        return [*_PAIRS[0], columns.SCORES[0]] if fits else None

    note = cells.once(pin.name)
    for where, value in records.read(pins.fetch(pin), is_known, _NAME_PAIRS, unnamed):
        if row := columns.filled(value, where, _NAME_PAIRS):
            names = _names(row, _PAIRS, where, _NAME_PAIRS)
            first, second = (columns.text(row.pop(name), name, where) for name in names)
            cell = str(next((row.pop(name) for name in columns.SCORES if name in row), ""))
            cells.note_unused(row, (), note)
            if (score := columns.number(cell)) is None:
                raise UserError(f"{where}: the score, {cell[:40]!r}, is no number. Mend the row.")
            yield first, second, score


def _is_triplet(names: set[str]) -> bool:
    return any(map(names.issuperset, _TRIPLETS))


def _names(
    row: dict[str, Any], known: list[tuple[str, str]], where: str, advice: str
) -> tuple[str, str]:
    """Returns the first known pair of columns that `row` has. Both must be filled."""
    names = next((pair for pair in known if row.keys() >= set(pair)), None)
    if names is None:
        raise UserError(f"{where}: the row has {records.column_list(row)}. {advice}")
    for name in names:
        if not columns.texts(row[name], where):
            raise UserError(f"{where}: {name} is empty. Fill it, or delete the row.")
    return names
