"""Which examples each step takes, at what share of the peak rates, and when training ends.

With `epochs: auto` it goes in cycles, in each of which the rates rise and fall (Loshchilov and
Hutter, arXiv 1608.03983). So every cycle ends in a finished model, wherever the end will be.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stages.core.train.history import Entry
from stages.core.train.settings import MOST_CYCLES, Finetune

_LEAST_BETWEEN_CHECKS, _LEAST_IN_A_CYCLE = 8, 32  # steps; a small set takes several epochs for them
_LEAST_GAIN = 0.002  # in the validation loss, for which a cycle is worth another


class Step(NamedTuple):
    """One step of the optimizer. Steps and epochs count from 1."""

    number: int
    epoch: int
    indices: list[int]
    factor: float  # on the peak rates
    validates: bool


@dataclass(frozen=True)
class Schedule:
    """The steps after `first` and up to `end`, of a run of at most `total`."""

    count: int  # of examples
    settings: Finetune
    seed: int
    first: int
    end: int
    total: int
    between_checks: int
    cycle: int  # steps, or 0 if the end is known

    def epoch_of(self, step: int) -> int:
        """Returns the epoch that holds the step."""
        return math.ceil(step / math.ceil(self.count / self.settings.batch_size))

    def steps(self, done: int, history: list[Entry]) -> Iterator[Step]:
        """Yields the steps after those that are `done`. `history` must grow as they are taken."""
        size, length = self.settings.batch_size, self.cycle or self.end - self.first
        epoch, order = 0, []
        for taken in range(done, self.end):
            cycles, within = divmod(taken - self.first, length)
            if cycles and not within and _gain(history, taken - length) < _LEAST_GAIN:
                return
            if epoch != (epoch := self.epoch_of(number := taken + 1)):
                order = np.random.default_rng([self.seed, epoch]).permutation(self.count).tolist()
            start = taken % math.ceil(self.count / size) * size
            factor = rate_factor(within, length, self.settings) / math.sqrt(cycles + 1)
            validates = number == self.end or not number % self.between_checks
            yield Step(number, epoch, order[start : start + size], factor, validates)


def make(count: int, settings: Finetune, seed: int, steps: int | None, span: slice) -> Schedule:
    """Returns the schedule for a `span` of the run. `steps` stands in for the number of epochs."""
    between, cycle = math.ceil(count / settings.batch_size), 0
    if steps is None and settings.epochs == "auto":
        between *= math.ceil(_LEAST_BETWEEN_CHECKS / between)
        cycle = between * math.ceil(_LEAST_IN_A_CYCLE / between)
        steps = MOST_CYCLES * cycle
    total = between * int(settings.epochs) if steps is None else steps
    return Schedule(count, settings, seed, *span.indices(total)[:2], total, between, cycle)


def rate_factor(done: int, total: int, settings: Finetune) -> float:
    """Returns the share of the peak rates for the step after `done` steps. No step gets 0."""
    warmup = round(settings.warmup * total)
    if done < warmup:
        return (done + 1) / warmup
    progress = (done - warmup) / max(1, total - warmup)
    decays = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress}
    return decays.get(settings.schedule, 1.0)


def _gain(history: list[Entry], since: int) -> float:
    """Returns by how much the lowest validation loss has fallen since that step."""
    checks = [entry for entry in history if entry.curve == "validation"]
    before = min(entry.values["loss"] for entry in checks if entry.step <= since)
    return before - min(entry.values["loss"] for entry in checks)
