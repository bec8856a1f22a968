"""A grid: the values that a weight may take. A new format of weights is a new `Grid`.

GPTQ, the plan and plain rounding see only what is here. A group is so many neighbours in a row that
share their levels, and `groups` is always [..., rows, groups, group size].
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor

from stages.core.errors import UserError

# The numbers that set each group's levels, each [..., rows, groups, 1]. Only their grid reads them.
Levels = Sequence[Tensor]
Rounding = Callable[[Tensor], Tensor]  # of a layer's inputs, [..., width], in fp32

_SMALLEST_SCALE = 2.0**-20
_LARGEST = torch.finfo(torch.float16).max
_ELEMENTS_AT_ONCE = {"cpu": 2**20, "cuda": 2**26}


@dataclass(frozen=True)
class Packed(ABC):
    """A weight on a grid, as it is stored. Each of its tensors is [..., rows, n]."""

    packed: Tensor  # uint8
    scales: Tensor  # fp16: all numbers that grow with their row's weights

    @property
    @abstractmethod
    def shape(self) -> torch.Size:
        """That of the weight."""

    @abstractmethod
    def dequantize(self) -> Tensor:
        """Returns the weight in fp32."""

    def dequantized_as(self, dtype: torch.dtype) -> Tensor:
        """Returns the weight, rounded once to `dtype`."""
        return self.dequantize().to(dtype)

    @abstractmethod
    def parts(self, name: str) -> dict[str, Tensor]:
        """Returns the tensors under the keys by which they are stored."""

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Returns it with `function` applied to each tensor, to move it or to take some rows."""
        return _combined([self], lambda tensors: function(tensors[0]))

    def rescaled(self, factors: Tensor) -> Self:
        """Returns it with each row multiplied by a positive factor, as nearly as fp16 allows."""
        sizes = storable(self.scales.float().abs() * factors[:, None])
        return replace(self, scales=sizes.half().copysign(self.scales))


P = TypeVar("P", bound=Packed)


class Grid(ABC, Generic[P]):
    """It must be hashable, and give finite levels also to a group of zeros."""

    bits: int  # of one code
    group_size: int

    @property
    def steps(self) -> float:
        """How many even steps across a group's span would leave the same error."""
        return (1 << self.bits) - 1

    @property
    def block(self) -> int:
        """So many weights of a row share their `Packed.scales`, which must divide it."""
        return self.group_size

    @property
    def vector(self) -> int:
        """So many neighbours take their values together, and so are rounded at once."""
        return 1

    @property
    def takes_factors(self) -> bool:
        """Whether a rounded row can be `rescaled`. If not, factors must be known beforehand."""
        return True

    @property
    def rounds_inputs(self) -> bool:
        """Whether the runtime rounds the layer's inputs too."""
        return False

    @property
    def needs_calibration(self) -> bool:
        """Whether it does so within a fixed range, which only data can tell."""
        return False

    def calibrated(self, weight: P, largest_input: Tensor) -> P:
        """Returns the weight with what `input_rounding` needs to know of the layer's inputs."""
        return weight

    def input_rounding(self, weight: P | None) -> Rounding:
        """Returns how the runtime rounds the inputs. Without a `weight`, their range is unknown."""
        return lambda inputs: inputs

    @abstractmethod
    def label(self, width: int) -> str:
        """Returns a few words for it, in a matrix of that width."""

    @abstractmethod
    def bytes(self, elements: int) -> int:
        """Returns what so many weights take in an export, with their scales."""

    @abstractmethod
    def span(self, groups: Tensor) -> Levels:
        """Returns the levels for plain rounding, which knows nothing but the weights."""

    def shared(self, groups: Tensor, costs: Tensor) -> Levels:
        """Returns what is fixed before any group is fitted, such as the scale of a super-block."""
        return ()

    @abstractmethod
    def fit(self, groups: Tensor, costs: Tensor, shared: Levels, count: int) -> Levels:
        """Returns up to `count` of each group's best levels, the best first, on a new first axis.

        An error counts `costs` times, [groups, group size]. The groups may be any of the weight's,
        and `shared` is theirs.
        """

    @abstractmethod
    def rounder(self, levels: Levels) -> Callable[[Tensor], Tensor]:
        """Returns the function that gives each value's nearest level, element by element.

        `levels` may have any shape that broadcasts with the values'.
        """

    def run_rounder(self, levels: Levels) -> Callable[[Tensor, Tensor], Tensor]:
        """Returns the `rounder` for a run of columns, [tiles, run, ...], and its metric.

        A run's error `e` costs `eᵀ · metric · e`, with a metric of [tiles, run, run]. That matters
        to a grid with a `vector`, whose runs are its vectors.
        """
        nearest = self.rounder(levels)
        return lambda values, metric: nearest(values)

    def stored_scales(self, scales: Tensor) -> Tensor:
        """Returns the nearest `Packed.scales` that an export holds, in the dtype that they have."""
        return storable(scales.abs()).copysign(scales).half()

    @abstractmethod
    def pack(self, groups: Tensor, levels: Levels) -> P:
        """Returns the nearest levels of `groups`, as they are stored."""

    @abstractmethod
    def take_parts(self, stored: dict[str, Tensor], name: str) -> P:
        """Removes what `Packed.parts` gave from `stored`, and returns the weight."""


class UnevenGrid(Grid[P]):
    """Its levels lie further apart as they grow, as floats do."""

    @abstractmethod
    def decisions(self, groups: Tensor, levels: Levels) -> tuple[Tensor, Tensor]:
        """Returns the nearest levels, and the squared error that rounding the other way adds."""


def round_to_nearest(weight: Tensor, grid: Grid[P]) -> P:
    """Rounds `weight`, [..., rows, columns], plainly."""
    rows = max(1, _ELEMENTS_AT_ONCE[weight.device.type] * weight.shape[-2] // weight.numel())
    parts = []
    for part in weight.split(rows, -2):
        require_storable(groups := part.float().unflatten(-1, (-1, grid.group_size)))
        parts.append(grid.pack(groups, grid.span(groups)))
    return joined(parts)


def require_storable(weight: Tensor, name: str = "a weight") -> None:
    """Refuses a weight that no export can hold, since all of them decode in fp16."""
    size = float(torch.stack(weight.detach().aminmax()).abs().max())
    if not size <= _LARGEST:
        value = "NaN" if math.isnan(size) else f"{size:.3g}, which is beyond fp16's {_LARGEST:.0f}"
        raise UserError(
            f"{name} holds {value}. Use a checkpoint without such values or, if tuning made them, "
            "lower lr."
        )


def storable(scales: Tensor) -> Tensor:
    """Returns the nearest positive scales that fp16 holds exactly."""
    return scales.clamp(min=_SMALLEST_SCALE).half().float()


def joined(parts: Sequence[P]) -> P:
    """Returns the rows of all `parts`, which have one grid, as one weight."""
    return _combined(parts, lambda tensors: torch.cat(tensors, -2))


def _combined(parts: Sequence[P], combine: Callable[[list[Tensor]], Tensor]) -> P:
    keys = [key for key, value in vars(parts[0]).items() if isinstance(value, Tensor)]
    return replace(parts[0], **{key: combine([vars(part)[key] for part in parts]) for key in keys})
