"""Takes most weights to uneven levels before `ldlq` rounds them: the surest first, wherever it is.

`ldlq` goes through the columns in one order for all rows. Among floats that order is poor, since
the large weights make most of the error, and each row has them elsewhere. Here each round fixes the
weights that would cost most if rounded the other way. All others move to make up for them, which
also settles many that lay near a tie.

For the loss `trace(Eᵀ G E H)`, the best move is `G⁻¹ · forces · H⁻¹`, with forces on the fixed
weights that bring them to their levels. One conjugate gradient step in each round keeps up with
those. Every tensor may have a first axis of experts, and nothing in the loop waits for the device.
"""

from collections.abc import Sequence
from itertools import pairwise, zip_longest
from typing import Any

import torch
from torch import Tensor

from stages.core.model import devices
from stages.core.quant.gptq.hessian import LDL
from stages.core.quant.grid import Levels, UnevenGrid

# These come from single layers' errors. Half as many rounds again would gain another 1%.
_ROUNDS = 32
_LEFT_FREE = 0.1  # With fewer, one step no longer keeps up, and `ldlq` does better.


def settle(
    weights: Sequence[Tensor],
    grid: UnevenGrid[Any],
    levels: Levels,
    inputs: LDL,
    outputs: Sequence[LDL],
) -> None:
    """Moves layers that read the same input, in place. `levels` has the rows of them all."""
    across, rows = _flexibility(inputs), [weight.shape[-2] for weight in weights]
    by_layer = zip(*(part.split(rows, -3) for part in levels), strict=True)
    for weight, own_levels, factors in zip_longest(weights, by_layer, outputs):
        _settle(weight, grid, own_levels, across, _flexibility(factors) if factors else None)


def _flexibility(factors: LDL) -> Tensor:
    """Returns the moment's inverse, with a size and a dtype that suit the device's products."""
    inverse = factors.inverse_moment()
    unit = inverse.diagonal(0, -2, -1).amin(-1)[..., None, None]
    return inverse.div_(unit).to(devices.autocast_dtype(inverse.device))


@torch.inference_mode()
def _settle(
    weight: Tensor, grid: UnevenGrid[Any], levels: Levels, across: Tensor, down: Tensor | None
) -> None:
    costs = 1 / across.diagonal(0, -2, -1).float()[..., None, :]  # of an error that others mend
    if down is not None:
        costs = costs / down.diagonal(0, -2, -1).float()[..., None]
    chosen, forces, move = (weight.new_zeros(weight.shape) for _ in range(3))
    is_fixed, curvature = torch.zeros_like(chosen, dtype=torch.bool), weight.new_zeros(())
    for count in _counts(weight.shape[-1]):
        nearest, margins = grid.decisions(weight.unflatten(-1, (-1, grid.group_size)), levels)
        chosen = torch.where(is_fixed, chosen, nearest.flatten(-2))
        margins = margins.flatten(-2).mul_(costs).masked_fill_(is_fixed, -1)
        is_fixed.scatter_(-1, margins.topk(count, sorted=False).indices, True)
        del nearest, margins

        missing = (chosen - weight).mul_(is_fixed)
        pull = missing * costs
        forces = pull.addcmul_(forces, _ratio(_dot(pull, move), curvature), value=-1)
        move = forces.to(across.dtype) @ across
        move = (move if down is None else down @ move).float()
        curvature = _dot(forces, move)
        weight.addcmul_(move, _ratio(_dot(missing, forces), curvature))


def _counts(columns: int) -> list[int]:
    """Returns how many of a row's weights each round fixes: fewer as fewer are left to move."""
    roots = (1 - (1 - _LEFT_FREE**0.5) * done / _ROUNDS for done in range(_ROUNDS + 1))
    return [before - after for before, after in pairwise(round(columns * r**2) for r in roots)]


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum((-2, -1), keepdim=True)


def _ratio(above: Tensor, below: Tensor) -> Tensor:
    return torch.where(below > 0, above / below, 0.0)
