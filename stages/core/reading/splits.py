"""Deals passages, documents, conversations or prompts into train, validation and test parts.

The parts share nothing. The held-out ones are dealt first, in an order that only the content and
`data.split_seed` decide. So they stay put when `seed` or `data.samples` changes.
"""

import heapq
import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from tqdm import tqdm

from stages.core.data.corpus import Row
from stages.core.data.rendering import UnusableError
from stages.core.data.settings import Data
from stages.core.errors import UserError
from stages.core.reading import passages
from stages.core.reading.passages import Relations, Unit, fingerprint
from stages.core.reading.row_formats import Item

T = TypeVar("T")
# A larger source is sampled down to this, unless the parts need more.
_SAMPLE_CHARS = 2**26


@dataclass
class SourceSplit:
    """One source, and what has been dealt from it."""

    name: str
    items: Iterable[Item]
    wanted: dict[str, int]  # sequences for each part
    parts: dict[str, list[Row]] = field(default_factory=dict)
    tokens: Counter[str] = field(default_factory=Counter)  # in each part
    dropped: Counter[str] = field(default_factory=Counter)  # units, by the reason
    first_dropped: dict[str, Unit] = field(default_factory=dict)  # for each reason

    def drop(self, unit: Unit, reason: str) -> None:
        """Counts a unit that is left out."""
        self.dropped[reason] += 1
        self.first_dropped.setdefault(reason, unit)

    def losses(self) -> list[str]:
        """Returns a sentence for each reason why units were left out."""
        return [
            f"{self.dropped[reason]:,} {unit.kind} are left out, since {reason} ({unit.where})"
            for reason, unit in self.first_dropped.items()
        ]


def sizes(data: Data) -> dict[str, int]:
    """Returns the number of sequences in each part, in the order of dealing."""
    return {"test": data.test_samples, "validation": data.validation_samples, "train": data.samples}


def shares(data: Data) -> list[dict[str, int]]:
    """Returns `sizes`, divided among the sources by their weights."""
    weights = [source.weight for source in data.sources()]
    divided: list[dict[str, int]] = [{} for _ in weights]
    for part, total in sizes(data).items():
        exact = [total * weight / sum(weights) for weight in weights]
        by_remainder = sorted(range(len(exact)), key=lambda index: -(exact[index] % 1))
        rounded_up = by_remainder[: total - sum(map(int, exact))]
        for index, share in enumerate(divided):
            share[part] = int(exact[index]) + (index in rounded_up)
    return divided


def assign(
    sources: list[SourceSplit], tokenize: Callable[[Unit], Row], data: Data, seed: int
) -> None:
    """Fills each source's parts. What one source holds out, no other may train on.

    `tokenize` raises `UnusableError` for a unit that has to be left out.
    """
    seen: set[int] = set()
    owners: dict[bytes, str] = {}  # the part that has each of the units' marks

    def fill(source: SourceSplit, part: str, supply: Iterator[Unit], relations: Relations) -> None:
        source.parts[part] = []
        while source.tokens[part] < source.wanted[part] * data.seqlen:
            if (unit := next(supply, None)) is None:
                raise _too_little(source, data)
            marks = relations.marks(unit)
            try:
                if any(owners.get(mark, part) != part for mark in marks):
                    shared = "text" if "text" in unit.row else "opening"
                    raise UnusableError(f"a held-out one has the same {shared}")
                source.parts[part].append(row := tokenize(unit))
            except UnusableError as reason:
                source.drop(unit, str(reason))
                continue
            owners.update(dict.fromkeys(marks, part))
            source.tokens[part] += len(row["tokens"]) if "text" in row else data.seqlen

    pools = [_pool(source, data, seen) for source in sources]
    for part in sizes(data):
        for source, (ranked, further, relations) in zip(sources, pools, strict=True):
            supply = iter(_shuffled([*ranked, *further], seed)) if part == "train" else ranked
            fill(source, part, supply, relations)


def _pool(
    source: SourceSplit, data: Data, seen: set[int]
) -> tuple[Iterator[Unit], list[Unit], Relations]:
    """Returns the units that may be held out, in their order, and those for training alone."""
    sample, further = _sample(source, data, seen), []
    chars, held_out = sum(map(_size, sample)), source.wanted["test"] + source.wanted["validation"]
    while _is_plenty(len(sample), chars, held_out, data):
        further.append(sample.pop())
        chars -= _size(further[-1])
    relations = Relations(sample)

    def rank(unit: Unit) -> tuple[bytes, bytes]:
        """Keeps a family together, in an order that owes nothing to the file's."""
        family = relations.family(unit)
        return fingerprint(f"{data.split_seed} {family}"), fingerprint(str(unit.row))

    return iter(sorted(sample, key=rank)), further, relations


def _sample(source: SourceSplit, data: Data, seen: set[int]) -> list[Unit]:
    """Reads the whole source, and returns its distinct units with the highest hashes, in order."""
    heap: list[tuple[int, Unit]] = []
    chars, floor, wanted = 0, -1, sum(source.wanted.values())
    units = passages.units(source.items, data.seqlen)
    for unit in tqdm(units, desc=source.name, delay=10, disable=None):
        key = int.from_bytes(fingerprint(f"{data.split_seed} {unit.outline[-1]}"))
        if unit.fault or key in seen:
            source.drop(unit, unit.fault or "they repeat an earlier one")
        elif key > floor:
            seen.add(key)
            heapq.heappush(heap, (key, unit))
            chars += _size(unit)
            while _is_plenty(len(heap), chars, wanted, data):
                floor, lowest = heapq.heappop(heap)
                seen.remove(floor)
                chars -= _size(lowest)
    return [unit for _, unit in sorted(heap, reverse=True)]


def _size(unit: Unit) -> int:
    return len(unit.outline[-1])


def _is_plenty(units: int, chars: int, sequences: int, data: Data) -> bool:
    needed = sequences * data.seqlen * passages.CHARS_PER_TOKEN
    return chars > max(_SAMPLE_CHARS, needed) and units > 4 * sequences


def _too_little(source: SourceSplit, data: Data) -> UserError:
    dealt = [row for rows in source.parts.values() for row in rows]
    needed, held_out = source.wanted["train"], source.wanted["test"] + source.wanted["validation"]
    total, train = source.tokens.total(), source.tokens["train"]
    if (dealt or source.dropped) and all("messages" in row for row in dealt):
        has = f"{len(dealt):,} usable conversations, and {needed + held_out:,} are needed"
    else:
        set_aside = max(held_out * data.seqlen, total - train)  # in whole passages or documents
        has = f"{total:,} tokens, and {set_aside + needed * data.seqlen:,} are needed"
    return UserError(
        f"{source.name} has too little distinct data: {has}. That leaves {train // data.seqlen:,} "
        f"of {needed:,} training sequences after {held_out:,} held-out ones. "
        + "".join(f"{loss}. " for loss in source.losses())
        + "Add data, or lower data.samples, data.validation_samples or data.test_samples."
    )


def split_prompts(
    prompts: list[str], wanted: dict[str, int], split_seed: int, seed: int
) -> dict[str, list[str]]:
    """Returns each part's prompts. Training prompts recur if there are too few."""
    held_out = wanted["test"] + wanted["validation"]
    if len(prompts) <= held_out:
        raise UserError(
            f"data.prompts has {len(prompts)} usable prompts, and the held-out parts alone take "
            f"{held_out}. Add prompts that wwb.prompts lacks, raise data.seqlen if prompts were "
            "too long for it, or lower data.validation_samples and data.test_samples."
        )
    order = sorted(prompts, key=lambda prompt: fingerprint(f"{split_seed} {prompt}"))
    rest = _shuffled(order[held_out:], seed)
    return {
        "test": order[: wanted["test"]],
        "validation": order[wanted["test"] : held_out],
        "train": list(itertools.islice(itertools.cycle(rest), wanted["train"])),
    }


def _shuffled(items: list[T], seed: int) -> list[T]:
    return random.Random(seed).sample(items, len(items))
