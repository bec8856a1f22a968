"""Second moments of activations and gradients, and their LDL factors."""

from dataclasses import dataclass

import torch
from torch import Tensor

_STRIP = {"cpu": 192, "cuda": 2048}


@dataclass(frozen=True)
class LDL:
    """A second moment, reordered and factored as `upper · diag(pivots) · upperᵀ`."""

    order: Tensor  # channels in the order of rounding
    upper: Tensor  # unit upper triangular: [a, b] is the share of a's error that b makes up for
    pivots: Tensor  # the cost of an error in each channel once that is done, in the channels' order


def ldl(moment: Tensor, damping: float, order_weights: Tensor | None = None) -> LDL:
    """Factors `moment`, [n, n], with the channels whose errors cost most first.

    Most others are then left to make up for them.
    """
    cost = moment.diagonal() if order_weights is None else moment.diagonal() * order_weights
    last_first = cost.argsort(stable=True)
    lower = cholesky(permuted(moment, last_first, last_first), damping)
    pivots = torch.empty_like(cost).index_copy_(0, last_first, lower.diagonal().square())
    return LDL(last_first.flip(0), lower.div_(lower.diagonal().clone()).flip(0, 1), pivots)


def cholesky(moment: Tensor, damping: float) -> Tensor:
    """Returns the lower factor of `moment` plus a share of its mean diagonal.

    The share is raised until the sum is positive definite.
    """
    unit = float(moment.diagonal().mean()) or 1.0
    while True:
        damped = moment.clone()
        damped.diagonal().add_(damping * unit)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if not failed or damping > 1e3:
            return torch.as_tensor(lower)
        damping = max(10 * damping, 1e-6)


def permuted(matrix: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Returns `matrix` with its rows and columns in these orders."""
    return matrix.index_select(0, rows).gather(1, columns.expand_as(matrix))


class SecondMoment:
    """Sums `xᵀ·x` over batches of rows, computing only the lower triangle."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._lower = torch.zeros(width, width, device=device)

    def add(self, rows: Tensor) -> None:
        """Adds `rows`, [positions, width], multiplied in their own dtype."""
        strip = _STRIP[rows.device.type]
        for start in range(0, len(self._lower), strip):
            stop = start + strip
            part, factors = self._lower[start:stop, :stop], (rows[:, start:stop].T, rows[:, :stop])
            if rows.dtype == part.dtype:
                part.addmm_(*factors)
            else:
                part.add_(torch.mm(*factors))

    def total(self) -> Tensor:
        """Returns `rowsᵀ · rows` over all that were added: [width, width]."""
        return self._lower.tril().add_(self._lower.tril(-1).T)
