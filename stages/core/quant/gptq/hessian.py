"""Second moments of activations and gradients, and their LDL factors."""

import math
from dataclasses import dataclass, replace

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
_LEAST_DAMPING = 0.003
_TOKEN_POWER = 0.75  # below 1, since one random gradient gives a noisy length
_LENGTH_POWER = -0.3  # so that a few very long inputs do not make up the whole moment


@dataclass(frozen=True)
class LDL:
    """A second moment, reordered and factored as `upper · diag(pivots) · upperᵀ`."""

    order: Tensor  # channels in the order of rounding
    upper: Tensor  # unit upper triangular: [a, b] is the share of a's error that b makes up for
    pivots: Tensor  # the cost of an error in each channel once that is done, in the channels' order
    group: int = 1  # so many neighbouring channels are also neighbours in `order`

    def divided(self, scales: Tensor) -> "LDL":
        """Returns the factors for channels that are divided by `scales`."""
        ordered = scales[self.order]
        upper = (self.upper * ordered).div_(ordered[:, None])
        return replace(self, upper=upper, pivots=self.pivots / scales.square())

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


def of_inputs(moment: Tensor, tokens: int, group: int = 1) -> LDL:
    """Factors the moment of so many inputs, shrunk towards its diagonal so as not to overfit."""
    own, mean = (_scarcity(moment, tokens) * share for share in _INPUT_SHRINKAGE)
    return ldl(moment, _LEAST_DAMPING + mean, None, group, own)


def of_outputs(moment: Tensor, tokens: int, weight: Tensor) -> LDL:
    """Factors the moment of the gradients at the outputs of `weight`, shrunk in the same way."""
    own, mean = (_scarcity(moment, tokens) * share for share in _OUTPUT_SHRINKAGE)
    return ldl(moment, _LEAST_DAMPING + mean, weight.square().mean(1), 1, own)


def solved(moment: Tensor, tokens: int, cross: Tensor) -> Tensor:
    """Returns the least-squares solution `moment⁻¹ · cross`, shrunk so as not to overfit."""
    own, mean = (_scarcity(moment, tokens) * share for share in _FIT_SHRINKAGE)
    return _FIT_SHARE * torch.cholesky_solve(cross, cholesky(moment, _LEAST_DAMPING + mean, own))


def _scarcity(moment: Tensor, tokens: int) -> float:
    """From 0 with plenty of tokens, to 1 with no more than there are channels."""
    return float(min(1.0, len(moment) / max(1, tokens)) ** 0.75)


def ldl(
    moment: Tensor,
    damping: float,
    order_weights: Tensor | None = None,
    group: int = 1,
    shrinkage: float = 0.0,
) -> LDL:
    """Factors `moment`, [n, n], with the channels whose errors cost most first.

    Most others are then left to make up for them. Each `group` of neighbours stays together.
    """
    cost = moment.diagonal() if order_weights is None else moment.diagonal() * order_weights
    groups = cost.reshape(-1, group)
    starts = groups.sum(1).argsort(stable=True)
    last_first = (groups[starts].argsort(dim=1, stable=True) + group * starts[:, None]).flatten()
    lower = cholesky(permuted(moment, last_first, last_first), damping, shrinkage)
    pivots = torch.empty_like(cost).index_copy_(0, last_first, lower.diagonal().square())
    return LDL(last_first.flip(0), lower.div_(lower.diagonal().clone()).flip(0, 1), pivots, group)


def cholesky(moment: Tensor, damping: float, shrinkage: float = 0.0) -> Tensor:
    """Returns the lower factor of `moment`, with its diagonal raised.

    Each element rises by `shrinkage` of itself and by `damping` of their mean. The damping is
    raised until the sum is positive definite.
    """
    mean = moment.diagonal().mean()
    unit = torch.where(mean > 0, mean, 1.0)
    while True:
        damped = moment.clone()
        damped.diagonal().mul_(1 + shrinkage).add_(damping * unit)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if not failed or damping > 1e3:
            return torch.as_tensor(lower)
        damping = max(10 * damping, 1e-6)


def triangle(moment: Tensor) -> Tensor:
    """Returns the lower triangle of a symmetric matrix as a vector, on the host."""
    return torch.cat([row[: count + 1] for count, row in enumerate(moment.cpu())])


def from_triangle(values: Tensor) -> Tensor:
    """Returns the matrix that `triangle` was given."""
    size = math.isqrt(2 * len(values))
    lower = torch.nn.utils.rnn.pad_sequence(list(values.split(list(range(1, size + 1)))), True)
    return lower + lower.tril(-1).T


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
        whole, strip = self._lower.clone(), _STRIP[self._lower.device.type]
        for start in range(strip, len(whole), strip):
            whole[:start, start : start + strip] = self._lower[start : start + strip, :start].T
        return whole
