"""Splits triplets into train and validation parts, and keeps the scored cases out of both."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest

from stages.core.data.readers import passages, quotas
from stages.core.embedding.cases import Cases
from stages.core.embedding.settings import Data
from stages.core.embedding.triplets import Triplet
from stages.core.errors import UserError

# An anchor with more positives names a class, which has to be taught. With fewer it is a question.
_MOST_POSITIVES = 8
_ENOUGH_FAMILIES = 8


def split(rows: Iterable[Triplet], data: Data, scored: Cases) -> dict[str, list[Triplet]]:
    """Returns the train and validation parts, in an order that the rows and `split_seed` decide.

    A family goes to one part: the rows of one question, or of one positive of a class.
    """
    distinct = sorted(set(rows))
    positives = defaultdict(set)
    for row in distinct:
        positives[_mark(row.anchor)].add(_mark(row.positive))
    classes = {anchor for anchor, texts in positives.items() if len(texts) > _MOST_POSITIVES}
    unseen = _without(distinct, _links(scored), classes)
    overlap = f"{len(distinct) - len(unseen):,} rows are left out, since `evaluate` scores them"
    if len(unseen) < len(distinct):
        print(f"data.source: {overlap}")

    by_key = defaultdict(list)
    for row in unseen:
        family = row[:2] if _mark(row.anchor) in classes else row[:1]
        by_key[" ".join(_mark(text).hex() for text in family)].append(row)
    keys = sorted(by_key, key=lambda key: quotas.position(key, data.split_seed))
    families = [by_key[key] for key in keys]
    count, validation = _validation(families, data.validation_samples)
    held_out = [(row.anchor, row.positive) for row in chain(*families[:count])]
    train = _without(chain(*families[count:]), held_out, classes)[: data.samples]
    if not (_has_contrast(distinct) or len(distinct) < 2):
        raise UserError(
            "in data.source every anchor has every positive, and no negative, so there is nothing "
            "to tell apart. Add negatives, or rows with other anchors and positives."
        )
    if len(train) < 2 or not _has_contrast(train):
        raise UserError(
            f"data.source has {len(distinct)} distinct rows, which leaves {len(train)} to train on "
            f"beside {len(validation)} held out. "
            + f"{overlap}: score other cases than those. " * (len(unseen) < len(distinct))
            + "Add rows with other anchors and positives, or lower data.validation_samples."
        )
    return {"train": train, "validation": validation}


def _validation(families: list[list[Triplet]], wanted: int) -> tuple[int, list[Triplet]]:
    """Returns how many families are held out, and the `wanted` rows, which they give in turn.

    The loss compares rows with each other, so that it would be 0 on those of a single family. If
    the first ones are all alike, a later one is moved up in `families`.
    """
    least = min(wanted, _ENOUGH_FAMILIES, max(2, int(quotas.SMALL_SHARE * len(families))))
    count = size = 0
    while count < len(families) and (count < least or size < wanted):
        count, size = count + 1, size + len(families[count])
    rows = list(filter(None, chain(*zip_longest(*families[:count]))))[:wanted]
    if rows and not _has_contrast(rows):
        for index in range(count, len(families)):
            if _has_contrast(varied := [families[index][0], *rows[: wanted - 1]]):
                families.insert(count, families.pop(index))
                return count + 1, varied
        return len(families), rows
    return count, rows


def _has_contrast(rows: list[Triplet]) -> bool:
    """Whether any anchor has a text to be told from, without which the loss is always 0."""
    candidates = {text for row in rows for text in row[1:] if text}
    alike = defaultdict[str, set[str]](set)
    for row in rows:
        alike[row.anchor].update(row[:2])
    return any(not candidates <= texts for texts in alike.values())


def _links(scored: Cases) -> Iterator[tuple[str, str]]:
    """Yields each text that is asked about, with one that it is compared with."""
    yield from ((first, second) for first, second, _ in scored.pairs)
    yield from ((row.anchor, text) for row in scored.triplets for text in row[1:])
    for search in scored.searches:
        for query in search.queries if not search.of_images else ():
            answers = [search.gallery[target] for target in query.targets]
            yield from ((caption, answer) for caption in query.captions for answer in answers)


def _without(
    rows: Iterable[Triplet], links: Iterable[tuple[str, str]], classes: set[bytes]
) -> list[Triplet]:
    """Returns the rows that neither ask a question of `links` nor compare the texts of one."""
    marked = [(_mark(asked), _mark(other)) for asked, other in links]
    questions, pairs = {asked for asked, _ in marked} - classes, set(map(frozenset, marked))

    def is_held_out(row: Triplet) -> bool:
        anchor, *others = map(_mark, row)
        return anchor in questions or any(frozenset((anchor, other)) in pairs for other in others)

    return [row for row in rows if not is_held_out(row)]


def _mark(text: str) -> bytes:
    return passages.fingerprint(text.casefold())
