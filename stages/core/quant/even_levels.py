"""Evenly spaced levels with 0 among them, and the search for good ones."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from stages.core.quant.grid import storable

# The shares of a group's span that are tried: the first, the last, and how many. The longer a group
# is, the rarer are its extremes. With more than 16 levels no clipping pays.
_SHRINKS = {"short": (1.04, 0.82, 12), "long": (1.0, 0.56, 12), "fine": (1.0, 1.0, 1)}
_MOST_COARSE_LEVELS, _LONGEST_SHORT_GROUP = 16, 128
_ELEMENTS_AT_ONCE = {"cpu": 2**19, "cuda": 2**26}  # on a CPU, what its cache holds


class EvenLevels(NamedTuple):
    """A group's levels are `step` times the whole numbers from `low` to `low + top`."""

    step: Tensor  # positive, with 1 for the axis along which a group runs
    low: Tensor  # the same shape: minus the zero point, or for 4 symmetric bits -8 or -7


def spanning(
    groups: Tensor, top: int, symmetric: bool, stored: Callable[[Tensor], Tensor] = storable
) -> EvenLevels:
    """Returns the levels that span each group. `stored` turns a step into one that can be used."""
    least, most = _ends(groups)
    if symmetric:
        step = stored(torch.maximum(-least, most) / ((top + 1) // 2))
        return EvenLevels(step, _symmetric_low(least, most, top))
    step = stored((most - least) / top)
    return EvenLevels(step, (least / step).round().clamp(min=-top))


def best(groups: Tensor, costs: Tensor, top: int, symmetric: bool, count: int) -> EvenLevels:
    """Returns what `Grid.fit` does, from among levels that span a share of each group."""
    length = "long" if costs.shape[-1] > _LONGEST_SHORT_GROUP else "short"
    tried = _SHRINKS["fine" if top >= _MOST_COARSE_LEVELS else length]
    shrinks = torch.linspace(*tried, device=groups.device).view(-1, 1, 1, 1)
    rows = max(1, _ELEMENTS_AT_ONCE[groups.device.type] // (costs.numel() * len(shrinks)))
    step, low = _candidates(groups, shrinks, top, symmetric)
    parts = zip(groups.split(rows), step.split(rows, 1), low.split(rows, 1), strict=True)
    errors = torch.cat([_error(*part, top, costs) for part in parts], 1) * step.square()
    chosen = errors.topk(min(count, len(errors)), 0, largest=False).indices
    return EvenLevels(step.gather(0, chosen), low.gather(0, chosen))


def clipped(multiples: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Clamps in place. These two are vectorized on a CPU, as `clamp` between tensors is not."""
    return torch.minimum(torch.maximum(multiples, low, out=multiples), high, out=multiples)


def _ends(groups: Tensor) -> tuple[Tensor, Tensor]:
    return groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)


def _symmetric_low(least: Tensor, most: Tensor, top: int) -> Tensor:
    """The side with one more level goes to the largest value."""
    return (most > -least).to(most.dtype) - (top + 1) // 2


def _candidates(groups: Tensor, shrinks: Tensor, top: int, symmetric: bool) -> EvenLevels:
    """Each tensor is [candidates, rows, groups, 1]."""
    least, most = _ends(groups)
    if symmetric:
        low = _symmetric_low(least, most, top)
        step = storable(shrinks * torch.maximum(least / low, most / (low + top)))
        return EvenLevels(step, low.expand_as(step))
    step = storable(shrinks * ((most - least) / top))
    return EvenLevels(step, (((least + most) / step - top) / 2).round_().clamp_(-top, 0))


def _error(groups: Tensor, step: Tensor, low: Tensor, top: int, costs: Tensor) -> Tensor:
    """Returns each candidate's error, in squared steps."""
    exact = groups * step.reciprocal()
    missed = clipped(exact.round(), low, low + top).sub_(exact)
    return missed.square_().mul_(costs).sum(-1, keepdim=True)
