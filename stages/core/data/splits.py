"""Deals passages, conversations or prompts into train, validation and test parts.

The parts share nothing. The held-out ones are dealt first, in an order that only the content and
`data.split_seed` decide. So they stay put when `seed` or `data.samples` changes.
"""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from stages.core.data import passages
from stages.core.data.corpus import Row
from stages.core.data.passages import Unit
from stages.core.data.rendering import UnusableError
from stages.core.data.row_formats import Chat, Document
from stages.core.data.settings import Data
from stages.core.errors import UserError

T = TypeVar("T")
Tokenize = Callable[[Row], Row]  # It may raise `UnusableError`.
# Only this much of a source is held in memory and shuffled.
_POOL_CHARS = 2**26


@dataclass
class SourceSplit:
    """One source, and what has been dealt from it."""

    name: str
    items: Iterable[str | Chat | Document]
    wanted: dict[str, int]  # sequences for each part
    parts: dict[str, list[Row]] = field(default_factory=dict)
    tokens: int = 0
    dropped: Counter[str] = field(default_factory=Counter)  # conversations, by the reason
    first_dropped: dict[str, str] = field(default_factory=dict)  # a place for each reason
    kinds: dict[str, str] = field(default_factory=dict)  # what was left out for each reason

    def drop(self, unit: Unit, reason: str) -> None:
        """Counts a conversation that is left out."""
        self.dropped[reason] += 1
        self.kinds[reason] = "conversations" if "messages" in unit.row else "texts"
        self.first_dropped.setdefault(reason, unit.where)

    def losses(self) -> list[str]:
        """Returns a sentence for each reason why conversations were left out."""
        return [
            f"{count:,} {self.kinds.get(reason, 'conversations')} are left out, since {reason} "
            f"({self.first_dropped[reason]})"
            for reason, count in self.dropped.items()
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


def assign(piles: list[SourceSplit], tokenize: Tokenize, data: Data, seed: int) -> None:
    """Fills each pile's parts. What one source holds out, no other may train on."""
    seen: set[bytes] = set()
    owners: dict[bytes, str] = {}  # the part that has each family
    streams = [passages.deduplicate(pile.items, data.seqlen, seen) for pile in piles]
    pools = [iter(sorted(_pool(one), key=lambda u: _rank(u, data.split_seed))) for one in streams]
    for part in sizes(data):
        for pile, pool, stream in zip(piles, pools, streams, strict=True):
            if part == "train":
                pool = itertools.chain(_shuffled(list(pool), seed), stream)
            _fill_part(pile, part, pool, tokenize, owners, data)


def _fill_part(
    pile: SourceSplit,
    part: str,
    supply: Iterator[Unit],
    tokenize: Tokenize,
    owners: dict[bytes, str],
    data: Data,
) -> None:
    pile.parts[part], tokens = [], 0
    while tokens < pile.wanted[part] * data.seqlen:
        if (unit := next(supply, None)) is None:
            raise _too_little(pile, tokens if part == "train" else 0, data)
        family = passages.fingerprint(unit.family)
        chat = "messages" in unit.row
        if unit.fault:
            pile.drop(unit, unit.fault)
        elif unit.repeats:
            pile.drop(unit, f"they repeat an earlier {'one' if chat else 'document'}")
        elif owners.get(family, part) != part:
            pile.drop(unit, f"a held-out one has the same {'first prompt' if chat else 'text'}")
        else:
            try:
                row = tokenize(unit.row)
            except UnusableError as reason:
                pile.drop(unit, str(reason))
                continue
            owners[family], size = part, data.seqlen if chat else len(row["tokens"])
            pile.parts[part].append(row)
            tokens, pile.tokens = tokens + size, pile.tokens + size


def _too_little(pile: SourceSplit, train_tokens: int, data: Data) -> UserError:
    dealt = [row for rows in pile.parts.values() for row in rows]
    needed, held_out = pile.wanted["train"], pile.wanted["test"] + pile.wanted["validation"]
    if (dealt or pile.dropped) and all("messages" in row for row in dealt):
        has = f"{len(dealt):,} usable conversations, and {needed + held_out:,} are needed"
    else:
        set_aside = max(held_out * data.seqlen, pile.tokens - train_tokens)  # in whole passages
        has = f"{pile.tokens:,} tokens, and {set_aside + needed * data.seqlen:,} are needed"
    room = train_tokens // data.seqlen
    return UserError(
        f"{pile.name} has too little distinct data: {has}. That leaves {room:,} of {needed:,} "
        f"training sequences after {held_out:,} held-out ones. "
        + "".join(f"{loss}. " for loss in pile.losses())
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
            f"{held_out}. Add prompts, raise data.seqlen if prompts were too long for it, "
            "or lower data.validation_samples and data.test_samples."
        )
    order = sorted(prompts, key=lambda prompt: passages.fingerprint(f"{split_seed} {prompt}"))
    rest = _shuffled(order[held_out:], seed)
    return {
        "test": order[: wanted["test"]],
        "validation": order[wanted["test"] : held_out],
        "train": list(itertools.islice(itertools.cycle(rest), wanted["train"])),
    }


def _pool(stream: Iterator[Unit]) -> Iterator[Unit]:
    room = _POOL_CHARS
    for unit in stream:
        yield unit
        if (room := room - unit.size) < unit.size:
            return


def _rank(unit: Unit, seed: int) -> tuple[bytes, bytes]:
    """Keeps a family together, in an order that owes nothing to the file's."""
    return passages.fingerprint(f"{seed} {unit.family}"), passages.fingerprint(str(unit.row))


def _shuffled(items: list[T], seed: int) -> list[T]:
    return random.Random(seed).sample(items, len(items))
