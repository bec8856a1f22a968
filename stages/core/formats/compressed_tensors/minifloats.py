"""The grids of small floats that NVIDIA's GPUs multiply natively: NVFP4 and FP8.

A code and its scale have at most four significant bits each, and a global scale is a power of two.
So every weight is exact in bf16, to which loaders unpack it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from stages.core.quant import tensor
from stages.core.quant.grid import Levels, Packed, Rounding, UnevenGrid, storable

_FP32_MANTISSA, _FP32_EXPONENT = 23, 0x7F800000
_ELEMENTS_AT_ONCE = {"cpu": 2**19, "cuda": 2**26}
_INPUT_HEADROOM = 1.5  # over the calibration's largest input; more would cost the smallest theirs


class Float(NamedTuple):
    """A type of float with a sign, and without infinities."""

    mantissa: int  # bits
    least_normal: float
    largest: float

    def nearest(self, values: Tensor) -> Tensor:
        """Rounds fp32 `values` in place. A tie goes to the even mantissa, as in hardware."""
        binades = _binades(values.clamp_(-self.largest, self.largest)).clamp_(min=self.least_normal)
        # Added to so large a number, a value keeps only as many bits as this type has.
        large = 1.5 * 2 ** (_FP32_MANTISSA - self.mantissa)
        return values.add_(binades, alpha=large).sub_(binades, alpha=large)


E2M1, E4M3 = Float(1, 1.0, 6.0), Float(3, 2.0**-6, 448.0)
# E4M3's precision over fp16's range. NVFP4's global scale later brings it into E4M3's own.
_SCALE = Float(E4M3.mantissa, 2.0**-20, 2.0**15)


@dataclass(frozen=True)
class FloatTensor(Packed):
    """Stands for `code · scale`. Its shape is [..., rows, columns]."""

    packed: Tensor  # uint8: the codes' own bits, and of two in a byte the first in the low half
    scales: Tensor  # fp16 [..., rows, groups]
    scheme: "FloatGrid"
    input_scale: Tensor | None = None  # fp32 [..., rows, 1], all alike: the inputs' global scale

    @property
    def shape(self) -> torch.Size:
        *leading, groups = self.scales.shape
        return torch.Size([*leading, groups * self.scheme.group_size])

    def dequantize(self) -> Tensor:
        groups = self.scheme.decoded(self.packed).unflatten(-1, (-1, self.scheme.group_size))
        return torch.flatten(groups.mul_(self.scales[..., None].float()), -2)

    def parts(self, name: str) -> dict[str, Tensor]:
        tensors = {"codes": self.packed, "scales": self.scales, "global": self.input_scale}
        return {f"{name}/{key}": part for key, part in tensors.items() if part is not None}


@dataclass(frozen=True)
class FloatGrid(UnevenGrid[FloatTensor]):
    """Codes that are floats, with one scale for each group. Manifests store its fields."""

    bits: int
    group_size: int
    narrow_inputs: bool  # The runtime rounds the inputs to the type of the codes.
    # The range of a scale's neighbours that are tried, counted from the one that `span` gives.
    _scales_tried: ClassVar[tuple[int, int]]

    @property
    def codes(self) -> Float:
        """The type of a code."""
        return E2M1 if self.bits == 4 else E4M3

    @property
    def takes_factors(self) -> bool:
        return False

    @property
    def rounds_inputs(self) -> bool:
        return self.narrow_inputs

    @property
    def _noise(self) -> float:
        """Rounded inputs add two or three times the KL of weights that GPTQ has rounded."""
        return 2.0 if self.narrow_inputs else 1.0

    def rounder(self, levels: Levels) -> Callable[[Tensor], Tensor]:
        (scales,), nearest = levels, self.codes.nearest
        return lambda values: nearest(values / scales).mul_(scales)

    def decisions(self, groups: Tensor, levels: Levels) -> tuple[Tensor, Tensor]:
        (scales,), codes = levels, self.codes
        values = (groups / scales).clamp_(-codes.largest, codes.largest)
        steps = _binades(values).clamp_(min=codes.least_normal).div_(1 << codes.mantissa)
        nearest = (values / steps).round_().mul_(steps)
        margins = steps.sub(values.sub_(nearest).abs_(), alpha=2).mul_(steps)
        return nearest.mul_(scales), margins.mul_(scales.square())

    def fit(self, groups: Tensor, costs: Tensor, shared: Levels, count: int) -> Levels:
        moves = torch.arange(*self._scales_tried, dtype=torch.int32, device=groups.device)
        moves = moves.view(-1, 1, 1, 1) << (_FP32_MANTISSA - _SCALE.mantissa)
        tried = _scales((self.span(groups)[0].view(torch.int32) + moves).view(torch.float32))
        rows = max(1, _ELEMENTS_AT_ONCE[groups.device.type] // (costs.numel() * len(tried)))
        errors = [
            self.rounder([scales])(part).sub_(part).square_().mul_(costs).sum(-1, keepdim=True)
            for part, scales in zip(groups.split(rows), tried.split(rows, 1), strict=True)
        ]
        best = torch.cat(errors, 1).topk(min(count, len(tried)), 0, largest=False).indices
        return [tried.gather(0, best)]

    def stored_scales(self, scales: Tensor) -> Tensor:
        return _scales(scales.float()).half()

    def pack(self, groups: Tensor, levels: Levels) -> FloatTensor:
        codes = self.codes.nearest(groups / levels[0]).flatten(-2)
        return FloatTensor(self.encoded(codes), levels[0][..., 0].half(), self)

    def take_parts(self, stored: dict[str, Tensor], name: str) -> FloatTensor:
        packed, scales = stored.pop(f"{name}/codes"), stored.pop(f"{name}/scales")
        return FloatTensor(packed, scales, self, stored.pop(f"{name}/global", None))

    def encoded(self, codes: Tensor) -> Tensor:
        """Returns the bits of codes that are given by their values."""
        # The bits of an exponent and a mantissa are fp32's, once the exponent has the type's bias.
        sizes = (codes.abs() * (2.0**-6 / self.codes.least_normal)).to(torch.float8_e4m3fn)
        bits = sizes.view(torch.uint8) >> (E4M3.mantissa - self.codes.mantissa)
        return tensor.pack(bits | (codes < 0).to(torch.uint8) << (self.bits - 1), self.bits)

    def decoded(self, packed: Tensor) -> Tensor:
        """Undoes `encoded`, in fp32."""
        if self.bits == 8:
            return packed.view(torch.float8_e4m3fn).float()
        bits = tensor.unpack(packed, self.bits)
        widened = (bits & 7) << (E4M3.mantissa - E2M1.mantissa) | (bits & 8) << 4
        return widened.view(torch.float8_e4m3fn).float().div_(E4M3.least_normal)


@dataclass(frozen=True)
class NVFP4(FloatGrid):
    """E2M1 codes, with an E4M3 scale for each 16 and a global scale that the writer chooses."""

    _scales_tried = -3, 7  # They put the largest weight between about 3.5 and 7.5.

    @property
    def steps(self) -> float:
        return 15.0 / self._noise

    @property
    def needs_calibration(self) -> bool:
        return self.narrow_inputs

    def label(self, width: int) -> str:
        return "NVFP4"

    def bytes(self, elements: int) -> int:
        return elements // 2 + elements // self.group_size

    def span(self, groups: Tensor) -> Levels:
        return [_scales(groups.abs().amax(-1, keepdim=True) / E2M1.largest)]

    def calibrated(self, weight: FloatTensor, largest_input: Tensor) -> FloatTensor:
        if not self.narrow_inputs:
            return weight
        scale = _input_scale(_INPUT_HEADROOM * largest_input.float()).to(weight.scales.device)
        return replace(weight, input_scale=scale.repeat(*weight.scales.shape[:-1], 1))

    def input_rounding(self, weight: FloatTensor | None) -> Rounding:
        known = None if weight is None else weight.input_scale
        return partial(_in_nvfp4, self.group_size, known if known is None else float(known.max()))


@dataclass(frozen=True)
class FP8(FloatGrid):
    """E4M3 codes, with a scale for each row. The runtime finds one for each token's inputs."""

    _scales_tried = 0, 8  # Those of another binade would give the same levels.

    @property
    def steps(self) -> float:
        return 80.0 / self._noise

    def label(self, width: int) -> str:
        return "FP8"

    def bytes(self, elements: int) -> int:
        return elements + 2 * (elements // self.group_size)

    def span(self, groups: Tensor) -> Levels:
        """The largest weight gets a code from 128 to 256, and so room for errors fed to it."""
        return [storable(_binades(groups.abs().amax(-1, keepdim=True)) / 128)]

    def input_rounding(self, weight: FloatTensor | None) -> Rounding:
        return _in_fp8


def grid(fields: dict[str, Any]) -> FloatGrid:
    """Returns the grid that a manifest describes."""
    return (NVFP4 if fields["bits"] == 4 else FP8)(**fields)


def global_scale(largest_scale: float) -> float:
    """Returns the power of two that brings a matrix's scales as high as E4M3 allows."""
    return float(_binades(torch.tensor(E4M3.largest / largest_scale)))


def _binades(values: Tensor) -> Tensor:
    """Returns the largest power of two within each value's size."""
    return (values.view(torch.int32) & _FP32_EXPONENT).view(torch.float32)


def _scales(scales: Tensor) -> Tensor:
    return _SCALE.nearest(scales.clamp(min=_SCALE.least_normal))


def _input_scale(largest: Tensor) -> Tensor:
    return torch.where(largest > 0, E4M3.largest * E2M1.largest / largest.clamp(min=1e-20), 1.0)


def _in_nvfp4(group_size: int, known_scale: float | None, inputs: Tensor) -> Tensor:
    groups = inputs.unflatten(-1, (-1, group_size))
    largest = groups.abs().amax(-1, keepdim=True)
    whole = known_scale or _input_scale(largest.max())
    scales = E4M3.nearest(largest.div_(E2M1.largest).mul_(whole)).div_(whole)
    return E2M1.nearest(groups / scales.clamp(min=1e-30)).mul_(scales).flatten(-2)


def _in_fp8(inputs: Tensor) -> Tensor:
    scales = inputs.abs().amax(-1, keepdim=True).div_(E4M3.largest).clamp_(min=1e-30)
    return E4M3.nearest(inputs / scales).mul_(scales)
