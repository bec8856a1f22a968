"""Sums of outer products, for little more than half the work of a plain matrix product."""

import torch
from torch import Tensor

_STRIP = {"cpu": 192, "cuda": 2048}


class SecondMoment:
    def __init__(self, width: int, device: torch.device) -> None:
        self._lower = torch.zeros(width, width, device=device)

    def add(self, rows: Tensor) -> None:
        strip = _STRIP[rows.device.type]
        for start in range(0, len(self._lower), strip):
            stop = start + strip
            self._lower[start:stop, :stop].addmm_(rows[:, start:stop].T, rows[:, :stop])

    def total(self) -> Tensor:
        """`rowsᵀ · rows` over all that were added."""
        return self._lower.tril() + self._lower.tril(-1).T
