"""Deals passages, documents and conversations into train, validation and test parts.

The parts share nothing. The held-out ones are dealt first, by each unit's `quotas.position`. So
they stay put when rows are added, and in a large source also when `seed` or `data.samples` changes.
"""

import heapq
import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile

from tqdm import tqdm

from stages.core.data.corpus import Row
from stages.core.data.readers import passages, quotas
from stages.core.data.readers.passages import Relations, Unit, fingerprint
from stages.core.data.readers.quotas import HELD_OUT, PARTS
from stages.core.data.readers.row_formats import Item
from stages.core.data.rendering import UnusableError
from stages.core.errors import UserError

# A larger source is sampled down to this, unless the parts need more.
_SAMPLE_CHARS = 2**26
_FEW_UNITS = 10
_MOST_CHATS_PER_WINDOW = 8


@dataclass
class SourceSplit:
    """One source, and what has been dealt from it."""

    name: str
    items: Iterable[Item]
    wanted: dict[str, int]  # sequences for each part, at most
    weight: float = 1.0
    held_out: dict[str, Iterable[Item]] = field(
        default_factory=dict
    )  # held-out parts that it brings
    parts: dict[str, list[Row]] = field(default_factory=lambda: {part: [] for part in PARTS})
    tokens: Counter[str] = field(default_factory=Counter)  # in each part
    filled: Counter[str] = field(default_factory=Counter)  # the same, with a chat as one window
    dropped: Counter[str] = field(default_factory=Counter)  # units, by the reason
    first_dropped: dict[str, Unit] = field(default_factory=dict)  # for each reason
    supply: deque[Unit] = field(default_factory=deque)  # what is still to be dealt, in order
    further: list[Unit] = field(default_factory=list)  # more of it, for training alone
    relations: Relations = field(default_factory=lambda: Relations([]))
    available: float = 0  # sequences; those of a large source are estimated
    uncut: set[str] = field(default_factory=set)  # held-out parts that may exceed what is wanted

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


@dataclass
class Dealer:
    """Fills the parts of sources. What one source holds out, no other may train on."""

    tokenize: Callable[[Unit], Row]  # raises `UnusableError` for a unit that has to be left out
    window: int
    split_seed: int
    seed: int
    tokens: float = 0  # for training, besides the wanted sequences; infinite for every row
    is_reserved: Callable[[str], bool] = lambda _: False
    by_tokens: Collection[str] = ()  # parts that take as many short chats as fill their windows
    auto: Collection[str] = ()  # parts whose size may vary, so that their rows need not
    _rows: dict[Unit, Row] = field(default_factory=dict)
    _seen: set[int] = field(default_factory=set)
    _owners: dict[bytes, str] = field(default_factory=dict)  # the part that has each mark

    def assign(self, sources: list[SourceSplit]) -> None:
        """Deals each source's own held-out parts, then those that it lacks, then training."""
        tests = [list(passages.units(s.held_out.get("test", ()), self.window)) for s in sources]
        given = [unit for test in tests for unit in test]
        for source in sources:
            self._read(source, given)
            # Each source tells its units apart in its own way.
            marks = (mark for unit in given for mark in source.relations.marks(unit))
            self._owners.update(dict.fromkeys(marks, "test"))
        tested = [unit.row for unit in given]
        brought = list(tested)
        for source, test in zip(sources, tests, strict=True):
            for unit in test:
                self._deal(source, "test", unit, is_given=True)
            units = passages.units(source.held_out.get("validation", ()), self.window)
            supply = _apart(source, self._ranked(source, units), tested)
            brought += [unit.row for unit in supply]
            self._fill(source, "validation", supply, source.wanted["validation"])
        lacking = [{part: s.wanted[part] * (not s.parts[part]) for part in PARTS} for s in sources]
        for source in sources:
            source.supply = _apart(source, source.supply, brought)
            source.further = list(_apart(source, source.further, brought))
        for part in HELD_OUT:
            for source, wanted in zip(sources, lacking, strict=True):
                self._hold_out(source, part, wanted)
        for source in sources:
            elsewhere = [row for s in sources if s is not source for row in _held_out(s)]
            source.supply = _apart(source, [*source.supply, *source.further], elsewhere)
        for source in sources:
            source.supply = deque(quotas.shuffled(list(source.supply), self.seed))
        while sum(source.tokens["train"] for source in sources) < self.tokens:
            if not (left := [source for source in sources if source.supply]):
                break
            behind = min(left, key=lambda source: source.tokens["train"] / source.weight)
            self._deal(behind, "train", behind.supply.popleft())
        for source in sources:
            self._fill(source, "train", source.supply, source.wanted["train"])

    def _training(self, source: SourceSplit) -> float:
        return math.inf if self.tokens else source.wanted["train"]

    def _hold_out(self, source: SourceSplit, part: str, wanted: dict[str, int]) -> None:
        """Deals a part from its end of the supply: a share of the positions, or else a number."""
        training, supply = self._training(source), source.supply
        spared = bool(training) + (part == "test" and bool(wanted["validation"]))
        if part == "validation":
            supply.reverse()
        sizes = quotas.held_out(wanted, math.inf if source.further else source.available, training)
        share, most = quotas.small_shares(wanted)[part], float(wanted[part])
        if part in self.auto and wanted[part] and sizes.get(part, most) == most:
            source.uncut.add(part)
            # The share is halved each time that the source doubles, and else stays the same.
            while share * source.available >= 2 * most:
                share /= 2
            most = math.inf
        elif sizes:
            share, most = 0, sizes[part]
        if share:
            # Of a few units, chance could hold out all.
            limit = len(supply) // len(PARTS)
            inside = takewhile(lambda unit: self._depth(source, part, unit) < share, supply)
            self._fill(source, part, supply, most, len(supply) - min(limit, len(list(inside))))
        # However small, a part needs something. It gets its size if training can spare that.
        lacks = sizes.get(part, 0) - source.filled[part] / self.window
        if lacks > 0 and (not share or training < math.inf):
            self._fill(source, part, supply, lacks, spared)
        elif wanted[part] and source.tokens[part] < 2:
            self._fill(source, part, supply, 1 / self.window, spared)

    def _depth(self, source: SourceSplit, part: str, unit: Unit) -> float:
        """Returns how far the unit lies from the end at which `part` begins."""
        position = quotas.position(source.relations.family(unit).hex(), self.split_seed)
        return position if part == "test" else 1 - position

    def _fill(
        self, source: SourceSplit, part: str, supply: deque[Unit], more: float, spared: int = 0
    ) -> None:
        """Deals `more` sequences, or all but `spared` units. One token alone predicts nothing."""
        end = source.filled[part] + (more and max(2, more * self.window))
        while source.filled[part] < end and len(supply) > spared:
            self._deal(source, part, supply.popleft())

    def _deal(self, source: SourceSplit, part: str, unit: Unit, is_given: bool = False) -> None:
        marks = source.relations.marks(unit)
        try:
            if unit.fault:
                raise UnusableError(unit.fault)
            if any(self._owners.get(mark, part) != part for mark in marks) and not is_given:
                shared = "text" if "text" in unit.row else "opening"
                raise UnusableError(f"a held-out one has the same {shared}")
            row = self.tokenize(unit) if is_given else self._row(unit)
        except UnusableError as reason:
            source.drop(unit, str(reason))
            return
        self._owners.update(dict.fromkeys(marks, part))
        source.parts[part].append(row)
        source.tokens[part] += len(row["tokens"])
        source.filled[part] += self._fills(row)

    def _row(self, unit: Unit) -> Row:
        if unit not in self._rows:
            if any(map(self.is_reserved, passages.prompts(unit.row))):
                raise UnusableError("they hold one of wwb.prompts")
            self._rows[unit] = self.tokenize(unit)
        return self._rows[unit]

    def _fills(self, row: Row) -> int:
        return len(row["tokens"]) if "text" in row else self.window

    def _read(self, source: SourceSplit, given: list[Unit]) -> None:
        """Sets the supply, which may be held out, and the further units."""
        sample, further, filled = self._sample(source), [], 0
        self._scale_held_out(source, sample)
        chars, held_out = sum(map(_size, sample)), sum(source.wanted[part] for part in HELD_OUT)
        while self._is_plenty(len(sample), chars, held_out):
            further.append(sample.pop())
            chars -= _size(further[-1])
        # Only so many units are tokenized as it takes to tell a small source.
        weights = [self.window if unit.openings else _size(unit) for unit in sample]
        measured = 0
        for number, unit in enumerate(sample):
            if number >= _FEW_UNITS and quotas.SMALL_SHARE * filled > held_out * self.window:
                break
            with suppress(UnusableError):
                filled += self._fills(self._row(unit))
            measured += weights[number]
        source.available = filled / self.window * (sum(weights) / (measured or 1))
        is_short = len(sample) < len(PARTS) or source.available < held_out + self._training(source)
        if len(sample) < _FEW_UNITS and is_short and held_out:
            sample = list(passages.finer(sample, chars // (2 * _FEW_UNITS), given))
        source.relations = Relations(sample)
        source.supply = deque(self._ranked(source, sample))
        source.further = further

    def _scale_held_out(self, source: SourceSplit, sample: list[Unit]) -> None:
        lengths = []
        for unit in sample[: 4 * _FEW_UNITS] if self.by_tokens else ():
            with suppress(UnusableError):
                row = self._row(unit)
                lengths.append(len(row["tokens"]) if "messages" in row else self.window)
        for part in self.by_tokens if lengths else ():
            per_window = self.window * len(lengths) // sum(lengths)
            source.wanted[part] *= max(1, min(per_window, _MOST_CHATS_PER_WINDOW))

    def _ranked(self, source: SourceSplit, units: Iterable[Unit]) -> list[Unit]:
        """Keeps a family together, in an order that owes nothing to the file's."""

        def rank(unit: Unit) -> tuple[float, bytes]:
            return self._depth(source, "test", unit), fingerprint(unit.whole)

        return sorted(units, key=rank)

    def _sample(self, source: SourceSplit) -> list[Unit]:
        """Reads the whole source, and returns the distinct units with the highest hashes first."""
        heap: list[tuple[int, Unit]] = []
        chars, floor, wanted = 0, -1, sum(source.wanted.values()) + self.tokens / self.window
        units = passages.units(source.items, self.window)
        for unit in tqdm(units, desc=source.name, delay=10, disable=None):
            key = int.from_bytes(fingerprint(f"{self.split_seed} {unit.whole}"))
            if unit.fault or key in self._seen:
                source.drop(unit, unit.fault or "they repeat an earlier one")
            elif key > floor:
                self._seen.add(key)
                heapq.heappush(heap, (key, unit))
                chars += _size(unit)
                while self._is_plenty(len(heap), chars, wanted):
                    floor, lowest = heapq.heappop(heap)
                    self._seen.remove(floor)
                    chars -= _size(lowest)
        return [unit for _, unit in sorted(heap, reverse=True)]

    def _is_plenty(self, units: int, chars: int, sequences: float) -> bool:
        needed = sequences * self.window * passages.CHARS_PER_TOKEN
        return chars > max(_SAMPLE_CHARS, needed) and units > 4 * sequences


def _held_out(source: SourceSplit) -> list[Row]:
    return [row for part in HELD_OUT for row in source.parts[part]]


def _apart(source: SourceSplit, units: Sequence[Unit], held_out: list[Row]) -> deque[Unit]:
    """Returns the units, without those that repeat text of the held-out rows."""
    texts = [unit.row.get("text", "") for unit in units]
    repeats = passages.with_held_out_text(texts, (row["text"] for row in held_out if "text" in row))
    kept: deque[Unit] = deque()
    for unit, is_repeat in zip(units, repeats, strict=True):
        if is_repeat:
            source.drop(unit, "a held-out one has the same text")
        else:
            kept.append(unit)
    return kept


def _size(unit: Unit) -> int:
    return len(unit.whole)


def require_every_part(sources: list[SourceSplit]) -> None:
    """Refuses sources that leave a part with nothing to predict."""
    for part in PARTS:
        if sum(len(row["tokens"]) for source in sources for row in source.parts[part]) < 2:
            raise UserError(
                f"there is too little distinct data in {', '.join(s.name for s in sources)}: "
                f"nothing is left for the {part} part. "
                + "".join(f"{loss}. " for source in sources for loss in source.losses())
                + "Add data: each of the three parts needs a row, or a few lines, of its own."
            )
