"""The 16 levels that each group of weights may take, and the search for good ones."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

TOP = 15  # the highest level, counted from the lowest
_SHRINKS = (1.0, 0.96, 0.92, 0.88, 0.84, 0.8)  # the shares of a group's span that are tried
_SMALLEST_STEP = 2.0**-20
_ELEMENTS_AT_ONCE = {"cpu": 2**18, "cuda": 2**26}  # on a CPU, what its cache holds


@dataclass(frozen=True)
class Grid:
    """A group's levels are `step` times the whole numbers from `low` to `low + TOP`."""

    step: Tensor  # positive, with 1 for the axis along which a group runs
    low: Tensor  # the same shape: minus the zero point, or -8 or -7 for a symmetric quantizer


@dataclass(frozen=True)
class Rounded:
    """A weight while it is worked on: unpacked codes, and their grid."""

    codes: Tensor  # int8, split into groups: the multiples of the step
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


def search(groups: Tensor, costs: Tensor, symmetric: bool) -> Grid:
    """Returns the grids with the least rounding error, each column's counted `costs` times.

    `groups` is [rows, groups, group size], and `costs` [groups, group size].
    """
    rows = max(1, _ELEMENTS_AT_ONCE[groups.device.type] // costs.numel())
    steps, lows = [], []
    for part in groups.split(rows):
        step, low = map(torch.stack, zip(*_candidates(part, symmetric), strict=True))
        errors = [_error(part, costs, *candidate) for candidate in zip(step, low, strict=True)]
        best = torch.stack(errors).min(0, keepdim=True).indices
        steps.append(step.gather(0, best)[0])
        lows.append(low.gather(0, best)[0])
    return Grid(torch.cat(steps), torch.cat(lows))


def _candidates(groups: Tensor, symmetric: bool) -> Iterator[tuple[Tensor, Tensor]]:
    least = groups.amin(-1, keepdim=True).clamp(max=0)
    most = groups.amax(-1, keepdim=True).clamp(min=0)
    for shrink in _SHRINKS:
        if symmetric:
            for low in (-8, -7):
                step = torch.maximum(least / low, most / (low + TOP))
                yield storable(shrink * step), torch.full_like(step, low)
        else:
            step = storable(shrink * (most - least) / TOP)
            centred = ((least + most) / step - TOP) / 2
            yield step, centred.floor().clamp(-TOP, 0)
            yield step, (centred.floor() + 1).clamp(-TOP, 0)


def _error(groups: Tensor, costs: Tensor, step: Tensor, low: Tensor) -> Tensor:
    exact = groups / step
    squares = exact.round().clamp_(low, low + TOP).sub_(exact).square_()
    return squares.mul_(costs).sum(-1, keepdim=True) * step.square()
