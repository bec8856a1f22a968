"""Chooses each weight's grid from a format's menu: the mix that fits with the least KL."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from stages.core.errors import UserError
from stages.core.quant.grid import Grid
from stages.core.quant.inventory import Inventory

_CURVE_POINTS = 100
_PRICES = 1e-3, 1e3  # between which that of time is sought, in units of the KL without one
_HALVINGS = 10
_CELLS = 2**17


class Knapsack:
    """Solves it for every size at once, by dynamic programming.

    Sizes are counted in cells. That is exact if few enough cells divide them all, as with most
    models. Otherwise they are rounded up, so that a result is never too large.
    """

    def __init__(self, units: Sequence[Sequence[tuple[int, float]]]) -> None:
        """Each option is its size and its cost."""
        least = [min(size for size, _ in unit) for unit in units]
        extras = [[size - low for size, _ in unit] for unit, low in zip(units, least, strict=True)]
        exact = math.gcd(*(extra for unit in extras for extra in unit)) or 1
        self._least = sum(least)
        self._cell = exact * max(1, -(-sum(map(max, extras)) // (exact * _CELLS)))
        self._cells = [[-(-extra // self._cell) for extra in unit] for unit in extras]
        self._costs = np.zeros(1)  # the least, for each number of cells that the options add up to
        self._picks = []
        for unit, cells in zip(units, self._cells, strict=True):
            table = np.full((len(unit), len(self._costs) + max(cells)), np.inf)
            for row, count, (_, cost) in zip(table, cells, unit, strict=True):
                row[count : count + len(self._costs)] = self._costs + cost
            self._picks.append(table.argmin(0).astype(np.uint8))
            self._costs = table.min(0)

    def best(self, size: int, slack: int) -> list[int]:
        """Returns each unit's option. They take at most `size`, and if they can `slack` less."""
        costs = self._costs[: (size - self._least) // self._cell + 1]
        start = max(0, -(-(size - slack - self._least) // self._cell))
        start = start if np.isfinite(costs[start:]).any() else 0
        total, picks = start + int(costs[start:].argmin()), []
        for choices, cells in zip(self._picks[::-1], self._cells[::-1], strict=True):
            picks.append(int(choices[total]))
            total -= cells[picks[-1]]
        return picks[::-1]

    def frontier(self, points: int) -> list[tuple[int, float]]:
        """Returns the least cost that fits each of so many evenly spaced sizes."""
        least = np.minimum.accumulate(self._costs)
        chosen = np.unique(np.linspace(0, len(least) - 1, points).astype(int))
        return [(self._least + int(cells) * self._cell, float(least[cells])) for cells in chosen]


class Option(NamedTuple):
    """Grids for some weights, with their bytes and the time that the runtime takes for them."""

    grids: Mapping[str, Grid[Any]]
    size: int
    time: float = 0


Units = Sequence[Sequence[Option]]  # The plan takes one option of each.


@dataclass(frozen=True)
class Menu:
    """What a format offers for one model, and what the choice must keep to."""

    init: str  # how the weights will be rounded
    other_bytes: int  # of all that has no grid
    units: Units
    fixed: Option | None = None  # the choice for all weights, if it is not the planner's
    room: int = 0  # the bytes that the units may take
    slack: int = 0  # so many of them may stay unused
    time: float = math.inf
    notes: Sequence[str] = ()  # on what could not be done as asked

    @property
    def needs_sensitivity(self) -> bool:
        """Whether GPTQ or the planner will ask how much each weight matters."""
        return bool(self.units) and (self.init == "gptq" or self.fixed is None)


@dataclass(frozen=True)
class Plan:
    """Each weight's grid, and what is predicted for them. KL needs a measured inventory."""

    grids: dict[str, Grid[Any]]
    size_bytes: int
    kl: float | None = None
    curve: list[tuple[int, float]] = field(default_factory=list)  # the least KL at each size


def make(menu: Menu, inventory: Inventory) -> Plan:
    """Returns the menu's fixed choice, or else the best that fits its room and its time."""

    def kl(option: Option) -> float:
        gptq = menu.init == "gptq"
        return sum(inventory[name].predicted_kl(grid, gptq) for name, grid in option.grids.items())

    costs = [[kl(option) for option in unit] for unit in menu.units]
    sack = _knapsack(menu.units, costs, 0)
    chosen = [menu.fixed] if menu.fixed else _best(menu, costs, sack)
    grids = {name: grid for option in chosen for name, grid in option.grids.items()}
    grids = {name: grids[name] for name in inventory if name in grids}
    size = menu.other_bytes + sum(option.size for option in chosen)
    if not grids or all(matrix.kl is None for matrix in inventory.values()):
        return Plan(grids, size)
    curve = [(menu.other_bytes + size, cost) for size, cost in sack.frontier(_CURVE_POINTS)]
    return Plan(grids, size, sum(map(kl, chosen)), curve)


def least_bytes(units: Units) -> int:
    """Returns what the smallest options take together."""
    return sum(min(option.size for option in unit) for unit in units)


def room_within(
    megabytes: float, units: Units, other_bytes: int, asker: str, advice: str = ""
) -> int:
    """Returns the bytes that a budget leaves to the units, or refuses one that is too small."""
    if (budget := round(megabytes * 1e6)) < (least := other_bytes + least_bytes(units)):
        raise UserError(
            f"{asker} is {megabytes:g}, but in that format this model takes at least "
            f"{math.ceil(least / 1e3) / 1e3:.10g} MB. Raise it to that{advice}."
        )
    return budget - other_bytes


def bits_per_weight(grids: Mapping[str, Grid[Any]], inventory: Inventory) -> float:
    """Returns the mean over the blocks' linear layers, with their scales. A float weight has 16."""
    layers = {n: m.rows * m.columns for n, m in inventory.items() if m.role == "linear"}
    stored = sum(grids[n].bytes(count) if n in grids else 2 * count for n, count in layers.items())
    return 8 * stored / sum(layers.values())


def labels(grids: Mapping[str, Grid[Any]], inventory: Inventory) -> dict[str, str]:
    """Returns a few words for each weight's grid."""
    return {name: grid.label(inventory[name].columns) for name, grid in grids.items()}


def summary(plan: Plan, menu: Menu, inventory: Inventory) -> str:
    """Returns lines for the log."""
    counts = Counter(labels(plan.grids, inventory).values()).most_common()
    lines = [*(f"{count:4} matrices: {label}" for label, count in counts), *menu.notes]
    lines.append(f"the weights will take {plan.size_bytes / 1e6:.1f} MB")
    if not menu.fixed and plan.size_bytes - menu.other_bytes < menu.room - menu.slack:
        lines.append("no mix of this format's grids comes nearer to the size that was asked for")
    return "\n".join(lines)


def _knapsack(units: Units, costs: list[list[float]], price: float) -> Knapsack:
    return Knapsack(
        [
            [(option.size, kl + price * option.time) for option, kl in zip(unit, kls, strict=True)]
            for unit, kls in zip(units, costs, strict=True)
        ]
    )


def _best(menu: Menu, costs: list[list[float]], unpriced: Knapsack) -> list[Option]:
    """Solves the knapsack, with the lowest price on time at which the result is fast enough."""

    def picked(picks: list[int]) -> list[Option]:
        return [unit[pick] for unit, pick in zip(menu.units, picks, strict=True)]

    def priced(price: float) -> list[Option]:
        return picked(_knapsack(menu.units, costs, price).best(menu.room, menu.slack))

    def is_fast(options: list[Option]) -> bool:
        return sum(option.time for option in options) <= menu.time

    finest = [max(unit, key=attrgetter("size")) for unit in menu.units]
    if sum(option.size for option in finest) <= menu.room:
        return finest
    picks = unpriced.best(menu.room, menu.slack)
    kl = sum(kls[pick] for kls, pick in zip(costs, picks, strict=True))
    if is_fast(best := picked(picks)) or not kl:
        return best
    low, high = (kl / menu.time * price for price in _PRICES)
    best = priced(high)
    for _ in range(_HALVINGS):
        if is_fast(tried := priced(price := math.sqrt(low * high))):
            best, high = tried, price
        else:
            low = price
    return best
