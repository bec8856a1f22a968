"""The multiple-choice knapsack: one option of each unit, with the least cost that fits a size."""

import math
from collections.abc import Sequence

import numpy as np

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
