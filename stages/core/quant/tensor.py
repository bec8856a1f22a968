"""The even grid: packed integer codes, with a scale and a zero point for each group."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from stages.core.quant import even_levels
from stages.core.quant.even_levels import EvenLevels
from stages.core.quant.grid import Grid, Levels, Packed, storable


@dataclass(frozen=True)
class Scheme(Grid["QuantizedTensor"]):
    """Evenly spaced levels, 0 among them. Manifests store its fields."""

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
        groups = elements // self.group_size
        zero_points = 0 if self.symmetric else -(-groups * self.bits // 8)
        return elements * self.bits // 8 + 2 * groups + zero_points

    def span(self, groups: Tensor) -> EvenLevels:
        return even_levels.spanning(groups, self.top, self.symmetric)

    def fit(self, groups: Tensor, costs: Tensor, shared: Levels, count: int) -> EvenLevels:
        return even_levels.best(groups, costs, self.top, self.symmetric, count)

    def rounder(self, levels: Levels) -> Callable[[Tensor], Tensor]:
        step, low = levels
        high = low + self.top
        return lambda values: even_levels.clipped(values.div(step).round_(), low, high).mul_(step)

    def pack(self, groups: Tensor, levels: Levels) -> "QuantizedTensor":
        step, low = levels
        scales, multiples = storable(step), (groups / step).round_().float()
        if self.symmetric:  # A negative scale mirrors the levels, to have one more above 0.
            signs = torch.where(low == -self.middle, 1.0, -1.0)
            codes, scales, zero_points = multiples * signs + self.middle, scales * signs, None
        else:
            codes, zero_points = multiples - low, (-low[..., 0]).to(torch.uint8)
        packed = pack(codes.clamp_(0, self.top).flatten(-2).to(torch.uint8), self.bits)
        return QuantizedTensor(packed, scales[..., 0].half(), zero_points, self)

    def take_parts(self, stored: dict[str, Tensor], name: str) -> "QuantizedTensor":
        zero_points = None if self.symmetric else stored.pop(f"{name}/zero_points")
        packed, scales = stored.pop(f"{name}/codes"), stored.pop(f"{name}/scales")
        return QuantizedTensor(packed, scales, zero_points, self)

    def label(self, width: int) -> str:
        groups = "whole rows" if self.group_size == width else f"groups of {self.group_size}"
        return f"{self.bits} bits, {groups}"


@dataclass(frozen=True)
class QuantizedTensor(Packed):
    """Stands for `(code - zero point) · scale`. Its shape is [..., rows, columns]."""

    packed: Tensor  # uint8 [..., rows, columns × bits / 8], the first code in the lowest bits
    scales: Tensor  # fp16 [..., rows, groups]
    zero_points: Tensor | None  # uint8 [..., rows, groups], or None if the scheme is symmetric
    scheme: Scheme

    @property
    def shape(self) -> torch.Size:
        *leading, groups = self.scales.shape
        return torch.Size([*leading, groups * self.scheme.group_size])

    def codes(self) -> Tensor:
        """Returns the codes, unpacked: uint8 in the weight's shape."""
        return unpack(self.packed, self.scheme.bits)[..., : self.shape[-1]]

    def dequantize(self) -> Tensor:
        groups = self.codes().float().unflatten(-1, (-1, self.scheme.group_size))
        zero = self.scheme.middle if self.zero_points is None else self.zero_points[..., None]
        return torch.flatten(groups.sub_(zero).mul_(self.scales[..., None].float()), -2)

    def dequantized_as(self, dtype: torch.dtype) -> Tensor:
        """On a GPU it is never written in fp32, which saves two thirds of the traffic."""
        if self.packed.is_cpu or self.scheme.bits == 8:
            return super().dequantized_as(dtype)
        codes = self.codes().view(torch.int8).unflatten(-1, (-1, self.scheme.group_size))
        points = self.zero_points
        zero = self.scheme.middle if points is None else points.view(torch.int8)[..., None]
        steps = codes - zero
        weight = torch.empty_like(steps, dtype=dtype)
        return torch.mul(steps, self.scales[..., None].float(), out=weight).flatten(-2)

    def grid(self) -> EvenLevels:
        """Returns each group's levels, as [..., rows, groups, 1]."""
        scales = self.scales[..., None].float()
        if self.zero_points is None:
            return EvenLevels(scales.abs(), (scales < 0).float() - self.scheme.middle)
        return EvenLevels(scales, -self.zero_points[..., None].float())

    def parts(self, name: str) -> dict[str, Tensor]:
        found = {"codes": self.packed, "scales": self.scales, "zero_points": self.zero_points}
        return {f"{name}/{key}": one for key, one in found.items() if one is not None}


def as_float(weight: Tensor | QuantizedTensor) -> Tensor:
    """Returns a quantized weight dequantized, and a float one as it is."""
    return weight.dequantize() if isinstance(weight, QuantizedTensor) else weight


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
