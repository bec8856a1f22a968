"""The levels that each group of weights may take, and the search for good ones."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

TOP = 15  # the highest level of 4 bits, counted from the lowest
# The shares of a group's span that are tried: the first, the last, and how many. The longer a group
# is, the rarer are its extremes. With 8 bits no clipping pays.
_SHRINKS = {"short": (1.04, 0.82, 12), "long": (1.0, 0.56, 12), "fine": (1.0, 1.0, 1)}
_LONGEST_SHORT_GROUP = 128
_SMALLEST_STEP = 2.0**-20
_ELEMENTS_AT_ONCE = {"cpu": 2**19, "cuda": 2**26}  # on a CPU, what its cache holds


@dataclass(frozen=True)
class Grid:
    """A group's levels are `step` times the whole numbers from `low` up: 16 for 4 bits."""

    step: Tensor  # positive, with 1 for the axis along which a group runs
    low: Tensor  # the same shape: minus the zero point, or for 4 symmetric bits -8 or -7


@dataclass(frozen=True)
class Rounded:
    """A weight while it is worked on: unpacked codes, and their grid."""

    codes: Tensor  # int8 (int16 for 8 bits), split into groups: the multiples of the step
    grid: Grid
    shape: torch.Size  # of the weight

    def weight(self) -> Tensor:
        """Returns the weight that the codes stand for, in fp32."""
        return (self.codes * self.grid.step).reshape(self.shape)

    def stored_weight(self) -> Tensor:
        """Returns it in fp16: within a hundredth of a step of its level, so it rounds back."""
        return self.weight().half()

    def cpu(self) -> "Rounded":
        """Returns a copy on the host."""
        return replace(
            self, codes=self.codes.cpu(), grid=Grid(self.grid.step.cpu(), self.grid.low.cpu())
        )


def storable(step: Tensor) -> Tensor:
    """Returns the nearest step that the export's fp16 holds exactly."""
    return step.clamp(min=_SMALLEST_STEP).half().float()


def search(groups: Tensor, costs: Tensor, symmetric: bool, top: int = TOP) -> Grid:
    """Returns the grids with the least rounding error, each column's counted `costs` times.

    `groups` is [rows, groups, group size], and `costs` [groups, group size].
    """
    found = finalists(groups, costs, symmetric, top, 1)
    return Grid(found.step[0], found.low[0])


def finalists(groups: Tensor, costs: Tensor, symmetric: bool, top: int, count: int) -> Grid:
    """Returns up to `count` of each group's best grids, as `search` ranks them, on a first axis."""
    kind = "fine" if top > TOP else "long" if costs.shape[-1] > _LONGEST_SHORT_GROUP else "short"
    shrinks = torch.linspace(*_SHRINKS[kind], device=groups.device).view(-1, 1, 1, 1)
    rows = max(1, _ELEMENTS_AT_ONCE[groups.device.type] // (costs.numel() * len(shrinks)))
    step, low = _candidates(groups, shrinks, symmetric, top)
    parts = zip(groups.split(rows), step.split(rows, 1), low.split(rows, 1), strict=True)
    errors = torch.cat([_error(*part, top, costs) for part in parts], 1) * step.square()
    best = errors.topk(min(count, len(errors)), 0, largest=False).indices
    return Grid(step.gather(0, best), low.gather(0, best))


def _candidates(
    groups: Tensor, shrinks: Tensor, symmetric: bool, top: int
) -> tuple[Tensor, Tensor]:
    """Returns steps and lowest codes, each [candidates, rows, groups, 1]."""
    least = groups.amin(-1, keepdim=True).clamp(max=0)
    most = groups.amax(-1, keepdim=True).clamp(min=0)
    if symmetric:  # The side with one more level goes to the largest value.
        low = (most > -least).to(groups.dtype) - (top + 1) // 2
        step = storable(shrinks * torch.maximum(least / low, most / (low + top)))
        return step, low.expand_as(step)
    step = storable(shrinks * ((most - least) / top))
    return step, (((least + most) / step - top) / 2).round_().clamp_(-top, 0)


def _error(groups: Tensor, step: Tensor, low: Tensor, top: int, costs: Tensor) -> Tensor:
    """Returns each candidate's error, in squared steps."""
    exact = groups * step.reciprocal()
    codes = exact.round()
    # These two are vectorized on a CPU, as `clamp` between tensors is not.
    torch.minimum(torch.maximum(codes, low, out=codes), low + top, out=codes)
    return codes.sub_(exact).square_().mul_(costs).sum(-1, keepdim=True)
