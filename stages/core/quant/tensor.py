"""The quantized tensor: packed integer codes, with a scale and a zero point for each group."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from stages.core.errors import UserError
from stages.core.quant import grids
from stages.core.quant.grids import Grid

_ELEMENTS_AT_ONCE = {"cpu": 2**20, "cuda": 2**26}


@dataclass(frozen=True)
class Scheme:
    """How a weight is quantized. A group is so many neighbours along the last axis."""

    bits: int  # from 1 to 8
    group_size: int
    symmetric: bool  # The zero point is then the middle code, and a scale may be negative.

    @property
    def top(self) -> int:
        """The highest code."""
        return (1 << self.bits) - 1

    @property
    def middle(self) -> int:
        """The zero point of a symmetric scheme."""
        return 1 << (self.bits - 1)

    def bytes(self, elements: int) -> int:
        """Returns what so many weights take in an export, with their scales and zero points."""
        groups = elements // self.group_size
        zero_points = 0 if self.symmetric else -(-groups * self.bits // 8)
        return elements * self.bits // 8 + 2 * groups + zero_points

    def label(self, width: int) -> str:
        """Returns a few words for it, in a matrix of that width."""
        groups = "whole rows" if self.group_size == width else f"groups of {self.group_size}"
        return f"{self.bits} bits, {groups}"


@dataclass(frozen=True)
class QuantizedTensor:
    """Stands for `(code - zero point) · scale`. Its shape is [..., rows, columns]."""

    packed: Tensor  # uint8 [..., rows, columns × bits / 8], the first code in the lowest bits
    scales: Tensor  # fp16 [..., rows, groups]
    zero_points: Tensor | None  # uint8 [..., rows, groups], or None if the scheme is symmetric
    scheme: Scheme

    @property
    def shape(self) -> torch.Size:
        """That of the weight."""
        *leading, groups = self.scales.shape
        return torch.Size([*leading, groups * self.scheme.group_size])

    def codes(self) -> Tensor:
        """Returns the codes, unpacked: uint8 in the weight's shape."""
        return unpack(self.packed, self.scheme.bits)[..., : self.shape[-1]]

    def dequantize(self) -> Tensor:
        """Returns the weight in fp32."""
        groups = self.codes().float().unflatten(-1, (-1, self.scheme.group_size))
        zero = self.scheme.middle if self.zero_points is None else self.zero_points[..., None]
        return torch.flatten(groups.sub_(zero).mul_(self.scales[..., None].float()), -2)

    def grid(self) -> Grid:
        """Returns each group's levels, as [..., rows, groups, 1]."""
        scales = self.scales[..., None].float()
        if self.zero_points is None:
            return Grid(scales.abs(), (scales < 0).float() - self.scheme.middle)
        return Grid(scales, -self.zero_points[..., None].float())

    def map(self, function: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        """Returns it with `function` applied to each part, to move it or to take some rows."""
        zero_points = None if self.zero_points is None else function(self.zero_points)
        return QuantizedTensor(
            function(self.packed), function(self.scales), zero_points, self.scheme
        )

    def parts(self, name: str) -> dict[str, Tensor]:
        """Returns the tensors under the keys by which they are stored."""
        found = {"codes": self.packed, "scales": self.scales, "zero_points": self.zero_points}
        return {f"{name}/{key}": one for key, one in found.items() if one is not None}


def take_parts(stored: dict[str, Tensor], name: str, scheme: Scheme) -> QuantizedTensor:
    """Removes what `parts` gave from `stored`, and returns the tensor."""
    zero_points = None if scheme.symmetric else stored.pop(f"{name}/zero_points")
    packed, scales = stored.pop(f"{name}/codes"), stored.pop(f"{name}/scales")
    return QuantizedTensor(packed, scales, zero_points, scheme)


def as_float(weight: Tensor | QuantizedTensor) -> Tensor:
    """Returns a quantized weight dequantized, and a float one as it is."""
    return weight.dequantize() if isinstance(weight, QuantizedTensor) else weight


def from_grid(multiples: Tensor, grid: Grid, scheme: Scheme) -> QuantizedTensor:
    """Packs whole `multiples` of the grid's steps, which are [..., rows, groups, group size]."""
    steps, multiples = grids.storable(grid.step), multiples.float()
    if scheme.symmetric:  # A negative scale mirrors the levels, to have one more above 0.
        signs = torch.where(grid.low == -scheme.middle, 1.0, -1.0)
        codes, steps, zero_points = multiples * signs + scheme.middle, steps * signs, None
    else:
        codes, zero_points = multiples - grid.low, (-grid.low[..., 0]).to(torch.uint8)
    packed = pack(codes.clamp_(0, scheme.top).flatten(-2).to(torch.uint8), scheme.bits)
    return QuantizedTensor(packed, steps[..., 0].half(), zero_points, scheme)


def round_to_nearest(weight: Tensor, scheme: Scheme) -> QuantizedTensor:
    """Quantizes `weight` with levels that span each group, 0 among them."""
    rows = max(1, _ELEMENTS_AT_ONCE[weight.device.type] * weight.shape[-2] // weight.numel())
    return joined([_nearest(part.float(), scheme) for part in weight.split(rows, -2)])


def joined(parts: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """Returns the rows of all `parts`, which have one scheme, as one tensor."""
    zero_points = [one.zero_points for one in parts if one.zero_points is not None]
    return QuantizedTensor(
        torch.cat([one.packed for one in parts], -2),
        torch.cat([one.scales for one in parts], -2),
        torch.cat(zero_points, -2) if zero_points else None,
        parts[0].scheme,
    )


def _nearest(weight: Tensor, scheme: Scheme) -> QuantizedTensor:
    groups = weight.unflatten(-1, (-1, scheme.group_size))
    least = groups.amin(-1, keepdim=True).clamp(max=0)
    most = groups.amax(-1, keepdim=True).clamp(min=0)
    if scheme.symmetric:  # The side with one more level goes to the largest value.
        step = grids.storable(torch.maximum(-least, most) / scheme.middle)
        low = (most > -least).float() - scheme.middle
    else:
        step = grids.storable((most - least) / scheme.top)
        low = (least / step).round().clamp(min=-scheme.top)
    if not step.isfinite().all():
        raise UserError("some weights are not finite. Check the model for NaN or infinity.")
    return from_grid((groups / step).round_(), Grid(step, low), scheme)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Packs uint8 `codes` along the last axis, which is padded to end with a whole byte."""
    count, size = _word(bits)
    words = pad(codes, (0, -codes.shape[-1] % count)).unflatten(-1, (-1, count))
    return _split(_join(words if size == 1 else words.long(), bits), 8, size)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """Returns the uint8 codes that `pack` was given, with its padding."""
    count, size = _word(bits)
    words = packed.unflatten(-1, (-1, size))
    return _split(_join(words if size == 1 else words.long(), 8), bits, count)


def _word(bits: int) -> tuple[int, int]:
    """Returns the fewest codes that fill whole bytes, and the number of those bytes."""
    common = math.gcd(bits, 8)
    return 8 // common, bits // common


def _join(fields: Tensor, bits: int) -> Tensor:
    word = fields[..., 0]
    for place in range(1, fields.shape[-1]):
        word = word | fields[..., place] << (bits * place)
    return word


def _split(words: Tensor, bits: int, count: int) -> Tensor:
    fields = [words >> (bits * place) & (1 << bits) - 1 for place in range(count)]
    return torch.stack(fields, -1).flatten(-2).to(torch.uint8)
