"""Second moments of activations and gradients, and their LDL factors.

Each may have a first axis of experts, and `tokens` then has a number for each.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from stages.core.errors import UserError

_STRIP = {"cpu": 192, "cuda": 2048}

# These come from runs on validation text. Each pair says, in units of `_scarcity`, by what share of
# itself a diagonal element is raised, and by what share of the mean one.
_INPUT_SHRINKAGE = 1.0, 0.5
_OUTPUT_SHRINKAGE = 2.0, 2.0
_FIT_SHRINKAGE = 1.0, 0.5
_FIT_SHARE = 0.65  # of the way to the least-squares fit
_LEAST_DAMPING, _ATTEMPTS = 0.003, 11
_TOKEN_POWER = 0.75  # below 1, since one random gradient gives a noisy length
_LENGTH_POWER = -0.3  # so that a few very long inputs do not make up the whole moment


@dataclass(frozen=True)
class LDL:
    """A second moment, reordered and factored as `upper · diag(pivots) · upperᵀ`."""

    order: Tensor  # channels in the order of rounding
    upper: Tensor  # unit upper triangular: [a, b] is the share of a's error that b makes up for
    pivots: Tensor  # the cost of an error in each channel once that is done, in the channels' order
    group: int = 1  # so many neighbouring channels are also neighbours in `order`
    run: int = 1  # so many channels in a row are rounded at once

    def divided(self, scales: Tensor) -> "LDL":
        """Returns the factors for channels that are divided by `scales`."""
        ordered = scales[self.order]
        upper = (self.upper * ordered).div_(ordered[:, None])
        return replace(self, upper=upper, pivots=self.pivots / scales.square())

    def in_runs(self, run: int) -> "LDL":
        """Returns the block form, in which so many channels in a row are rounded at once."""
        if run == 1:
            return self
        columns, within = self.upper.unflatten(-1, (-1, run)), self._within(run)
        upper = (columns.transpose(-3, -2) @ inverse(within)).transpose(-3, -2).flatten(-2)
        return replace(self, upper=upper, pivots=self.pivots_in_runs(run), run=run)

    def pivots_in_runs(self, run: int) -> Tensor:
        """Returns the cost of an error in each channel, if its own run does not make up for it."""
        ordered = self.pivots.take_along_dim(self.order, -1).unflatten(-1, (-1, run, 1))
        costs = (self._within(run).square() @ ordered).flatten(-3)
        return self.pivots.scatter(-1, self.order, costs)

    def _within(self, run: int) -> Tensor:
        runs: Tensor = self.upper.unflatten(-1, (-1, run)).unflatten(-3, (-1, run))
        return runs.diagonal(0, -4, -2).movedim(-1, -3)

    def inverse_moment(self) -> Tensor:
        """Returns the inverse of the damped moment, in the channels' own order."""
        roots = self.pivots.take_along_dim(self.order, -1).sqrt()
        factor, places = inverse(self.upper).div_(roots[..., None]), self.order.argsort()
        factor = factor.gather(-1, places[..., None, :].expand_as(factor))
        return factor.mT @ factor

    def shares(self) -> Tensor:
        """Returns the pivots as shares of the trace, which includes any damping."""
        return self.pivots / (self.upper.square().sum(0) @ self.pivots[self.order])


def require_finite(place: str, *statistics: Tensor) -> None:
    """Refuses statistics that were taken at `place`, if they hold NaN or infinity."""
    if not torch.stack([values.isfinite().all() for values in statistics]).all():
        raise UserError(
            f"on the calibration data, the inputs or gradients of {place} hold NaN or infinity. "
            "Use a checkpoint that computes finite values in fp32 or, after tuning, lower lr."
        )


def emphasis(sizes: Tensor, lengths: Tensor) -> Tensor:
    """Returns each input's factor, [tokens, 1], from its squared length and its gradient's."""
    return (lengths**_TOKEN_POWER * sizes.clamp(min=1e-20) ** _LENGTH_POWER).sqrt()[:, None]


def squared_lengths(rows: Tensor) -> Tensor:
    """Returns each row's squared length, in fp32."""
    return torch.as_tensor(torch.linalg.vector_norm(rows, dim=-1)).float().square()


def of_inputs(moment: Tensor, tokens: int | Tensor, group: int = 1, vector: int = 1) -> LDL:
    """Factors the moment of so many inputs, shrunk towards its diagonal so as not to overfit."""
    shrinkage, mean = (_scarcity(moment, tokens) * share for share in _INPUT_SHRINKAGE)
    return ldl(moment, _LEAST_DAMPING + mean, None, group, shrinkage, vector)


def of_outputs(moment: Tensor, tokens: int | Tensor, weight: Tensor) -> LDL:
    """Factors the moment of the gradients at the outputs of `weight`, shrunk in the same way."""
    shrinkage, mean = (_scarcity(moment, tokens) * share for share in _OUTPUT_SHRINKAGE)
    return ldl(moment, _LEAST_DAMPING + mean, weight.square().mean(-1), 1, shrinkage)


def solved(moment: Tensor, tokens: int | Tensor, cross: Tensor) -> Tensor:
    """Returns the least-squares solution `moment⁻¹ · cross`, shrunk so as not to overfit."""
    shrinkage, mean = (_scarcity(moment, tokens) * share for share in _FIT_SHRINKAGE)
    lower = cholesky(moment, _LEAST_DAMPING + mean, shrinkage)
    half = torch.linalg.solve_triangular(lower, cross, upper=False)
    return torch.as_tensor(_FIT_SHARE * torch.linalg.solve_triangular(lower.mT, half, upper=True))


def _scarcity(moment: Tensor, tokens: int | Tensor) -> Any:
    """From 0 with plenty of tokens, to 1 with no more than there are channels."""
    width = moment.shape[-1]
    enough = tokens.clamp(min=width)[:, None] if isinstance(tokens, Tensor) else max(tokens, width)
    return (width / enough) ** 0.75


def ldl(
    moment: Tensor,
    damping: float | Tensor,
    order_weights: Tensor | None = None,
    group: int = 1,
    shrinkage: float | Tensor = 0.0,
    vector: int = 1,
) -> LDL:
    """Factors `moment`, [n, n], with the channels whose errors cost most first.

    Most others are then left to make up for them. Each `group` of neighbours stays together, and
    each `vector` of them in its order.
    """
    cost = moment.diagonal(0, -2, -1) * (1 if order_weights is None else order_weights)
    groups = cost.unflatten(-1, (-1, group // vector, vector)).sum(-1)
    starts = groups.sum(-1, keepdim=True).argsort(dim=-2, stable=True)
    within = groups.take_along_dim(starts, -2).argsort(dim=-1, stable=True)
    backwards = torch.arange(vector - 1, -1, -1, device=cost.device)
    last_first = ((vector * within + group * starts)[..., None] + backwards).flatten(-3)
    lower = cholesky(permuted(moment, last_first, last_first), damping, shrinkage)
    roots = lower.diagonal(0, -2, -1).clone()
    pivots = torch.empty_like(cost).scatter_(-1, last_first, roots.square())
    return LDL(last_first.flip(-1), lower.div_(roots[..., None, :]).flip(-2, -1), pivots, group)


def cholesky(moment: Tensor, damping: float | Tensor, shrinkage: float | Tensor = 0.0) -> Tensor:
    """Returns the lower factor of `moment`, with its diagonal raised.

    Each element rises by `shrinkage` of itself and by `damping` of their mean. The damping is
    raised until the sum is positive definite.
    """
    mean = moment.diagonal(0, -2, -1).mean(-1, keepdim=True)
    unit = torch.where(mean > 0, mean, 1.0)
    added = damping * unit
    for _ in range(_ATTEMPTS):
        damped = moment.clone()
        damped.diagonal(0, -2, -1).mul_(1 + shrinkage).add_(added)
        lower, failed = torch.linalg.cholesky_ex(damped)
        del damped
        if not failed.any():
            break
        added = torch.where(failed[..., None] > 0, torch.maximum(10 * added, 1e-6 * unit), added)
    return torch.as_tensor(lower)


def inverse(uppers: Tensor) -> Tensor:
    """Returns the inverse of each unit upper triangular matrix."""
    identity = torch.eye(uppers.shape[-1], dtype=uppers.dtype, device=uppers.device)
    return torch.as_tensor(
        torch.linalg.solve_triangular(uppers, identity, upper=True, unitriangular=True)
    )


def triangle(moment: Tensor) -> Tensor:
    """Returns the lower triangle of a symmetric matrix as a vector."""
    lower = moment.new_ones(moment.shape[-2:], dtype=torch.bool).tril_()
    return moment.flatten(-2)[..., lower.flatten()]


def from_triangle(values: Tensor) -> Tensor:
    """Returns the matrix that `triangle` was given."""
    size = math.isqrt(2 * values.shape[-1])
    lower = values.new_zeros(*values.shape[:-1], size, size)
    lower.masked_scatter_(lower.new_ones(size, size, dtype=torch.bool).tril_(), values)
    return lower + lower.tril(-1).mT


def permuted(matrix: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Returns `matrix` with its rows and columns in these orders."""
    return matrix.gather(-2, rows[..., None].expand_as(matrix)).gather(
        -1, columns[..., None, :].expand_as(matrix)
    )


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `leftᵀ · right`, multiplied in their own dtype, to `total`."""
    if left.dtype == total.dtype:
        total.addmm_(left.T, right)
    else:
        total.add_(left.T @ right)


class SecondMoment:
    """Sums `xᵀ·x` over batches of rows, computing only the lower triangle."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._lower = torch.zeros(width, width, device=device)

    def add(self, rows: Tensor) -> None:
        """Adds `rows`, [positions, width], multiplied in their own dtype."""
        strip = _STRIP[rows.device.type]
        for start in range(0, len(self._lower), strip):
            stop = start + strip
            add_product(self._lower[start:stop, :stop], rows[:, start:stop], rows[:, :stop])

    def total(self) -> Tensor:
        """Returns `rowsᵀ · rows` over all that were added, [width, width]. Add no more after it."""
        whole, strip = self._lower, _STRIP[self._lower.device.type]
        for start in range(strip, len(whole), strip):
            whole[:start, start : start + strip] = whole[start : start + strip, :start].T
        return whole
