"""llama.cpp's grids below 3.5 bits, on which 4 or 8 neighbours take one point of a codebook.

A weight is `step · sign · magnitude`, and the point has the magnitudes. A group's step is an odd
multiple of a unit that 256 weights share. Most types store 7 signs for 8 weights, of which an even
number must then be negative.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from stages.core.formats.gguf.ggml_grid import SUPER_BLOCK, GgmlGrid
from stages.core.quant import tensor
from stages.core.quant.grid import Levels, Packed, storable

_SIGNED_TOGETHER, _MOST_UNITS = 8, 31
_AT_ONCE = {"cpu": 2**19, "cuda": 2**26}
_LANES = 32
_MOST_TERMS = 64  # in the cost of a vector


@dataclass(frozen=True)
class CodebookGrid(GgmlGrid["Points"]):
    """Its levels are the step and the unit."""

    units_in_scale: int  # The file stores so many units as one number.
    has_even_signs: bool = True

    @property
    def block(self) -> int:
        return SUPER_BLOCK

    @property
    def vector(self) -> int:
        return _SIGNED_TOGETHER if self.has_even_signs else self._point_size

    @property
    def _point_size(self) -> int:
        return 8 if self.bits == 2 else 4

    def shared(self, groups: Tensor, costs: Tensor) -> Levels:
        count, top = self.block // self.group_size, _codebook(self, groups.device).magnitudes[-1]
        largest = groups.abs().amax(-1).unflatten(-1, (-1, count)).amax(-1, keepdim=True)
        scales = storable(largest * (self.units_in_scale / (top * _MOST_UNITS)))
        return [(scales / self.units_in_scale).repeat_interleave(count, -2)]

    def fit(self, groups: Tensor, costs: Tensor, shared: Levels, count: int) -> Levels:
        """It ranks the steps as if each weight could take any magnitude, which needs no search."""
        magnitudes = _codebook(self, groups.device).magnitudes
        least, gap = magnitudes[0], magnitudes[1] - magnitudes[0]
        odd = torch.arange(1, _MOST_UNITS + 1, 2, device=groups.device).view(-1, 1, 1, 1)
        rows, errors = max(1, _AT_ONCE[groups.device.type] // (costs.numel() * len(odd))), []
        for part in (groups / (shared[0] * gap)).abs_().split(rows):
            places = (part / odd).sub_(least / gap)
            missed = places.round().clamp_(0, len(magnitudes) - 1).sub_(places)
            errors.append(missed.square_().mul_(costs).sum(-1, keepdim=True).mul_(odd * odd))
        chosen = torch.cat(errors, 1).topk(count, 0, largest=False).indices
        return [steps := (2 * chosen + 1) * shared[0], shared[0].expand_as(steps)]

    def rounder(self, levels: Levels) -> Callable[[Tensor], Tensor]:
        """The neighbours lie along the last axis."""
        return lambda values: self._plainly(values / levels[0])[0].mul_(levels[0])

    def run_rounder(self, levels: Levels) -> Callable[[Tensor, Tensor], Tensor]:
        def nearest(values: Tensor, metric: Tensor) -> Tensor:
            points, _ = self._nearest((values / levels[0]).flatten(2), metric)
            return points.view_as(values).mul_(levels[0])

        return nearest

    def pack(self, groups: Tensor, levels: Levels) -> "Points":
        step, unit = levels
        points, numbers = self._plainly(groups / step)
        blocks = *groups.shape[:-2], groups.shape[-2] * self.group_size // self.block, -1
        signs = tensor.pack((points < 0).reshape(blocks).to(torch.uint8), 1)
        counts = (step / unit).div_(2).floor_().reshape(blocks).to(torch.uint8)
        scales = unit[..., :: self.block // self.group_size, 0] * self.units_in_scale
        packed = self._laid_out(numbers.reshape(blocks), signs, counts)
        return Points(packed.flatten(-2), scales.half(), self)

    def take_parts(self, stored: dict[str, Tensor], name: str) -> "Points":
        return Points(stored.pop(f"{name}/codes"), stored.pop(f"{name}/scales"), self)

    def decoded(self, packed: Tensor, scales: Tensor) -> Tensor:
        """Returns the weight in fp32, given the parts of `Points`."""
        numbers, signs, counts = self._taken_apart(packed.unflatten(-1, (scales.shape[-1], -1)))
        book = _codebook(self, packed.device)
        steps = (2 * counts + 1) * (scales.float() / self.units_in_scale)[..., None]
        weight = book.points.index_select(0, numbers.flatten()).view(*counts.shape, -1)
        weight.mul_(book.signs.index_select(0, signs.flatten().int()).view_as(weight))
        return weight.mul_(steps[..., None]).flatten(-3)

    def _plainly(self, exact: Tensor) -> tuple[Tensor, Tensor]:
        """`_nearest` for neighbours along the last axis, whose errors all cost the same."""
        metric = torch.eye(self.vector, device=exact.device)[None]
        parts = exact.reshape(1, -1, self.vector).split(
            _AT_ONCE[exact.device.type] // _MOST_TERMS, 1
        )
        nearest = [self._nearest(part.mT.contiguous(), metric) for part in parts]
        points, numbers = (torch.cat(pieces, -1).mT for pieces in zip(*nearest, strict=True))
        return points.reshape(exact.shape), numbers

    def _nearest(self, exact: Tensor, metric: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the signed points nearest to `exact`, [tiles, vector, n], and their numbers.

        With the signs settled, an error's cost is linear in a point's magnitudes and in their
        products by pairs. So one matrix product scores all points, under any `metric`.
        """
        book, size = _codebook(self, exact.device), self._point_size
        signs = torch.ones_like(exact).copysign_(exact)
        if self.has_even_signs:  # An odd number is mended where that costs least.
            costs = exact.abs().mul_(metric.diagonal(0, 1, 2)[..., None])
            cheapest = costs.min(1, keepdim=True).indices
            signs.scatter_(1, cheapest, signs.gather(1, cheapest) * signs.prod(1, keepdim=True))
        points, numbers = exact.clone(), []
        for start in range(0, self.vector, size):  # A second point makes up for the first's error.
            part = slice(start, start + size)
            points[:, part] = 0
            linear = (metric[:, part] @ (exact - points)).mul_(signs[:, part])
            first, second = book.pairs + start
            paired = signs.index_select(1, first).mul_(signs.index_select(1, second))
            terms = torch.cat([linear, paired.mul_(metric[:, first, second, None])], 1)
            numbers.append(_cheapest(terms.mT.flatten(0, 1), book.terms).view(len(exact), -1))
            points[:, part] = book.points[numbers[-1]].mT * signs[:, part]
        return points, torch.stack(numbers, 1)

    def _laid_out(self, numbers: Tensor, signs: Tensor, counts: Tensor) -> Tensor:
        """Returns each block's bytes after its scale. A step has `2 · count + 1` units."""
        low, high = (numbers & 255).to(torch.uint8), (numbers >> 8).to(torch.uint8)
        if not self.has_even_signs:
            high = tensor.pack(high, 4 - self.bits)
            parts = [low, signs, high] if self.bits == 2 else [low, high, signs]
            return torch.cat([*parts, tensor.pack(counts, 4)], -1)
        if self.name == "IQ2_XS":
            codes = torch.stack([low, high | signs << 1], -1).flatten(-2)
            return torch.cat([codes, tensor.pack(counts, 4)], -1)
        # A group has a word of 32 bits, with its four times 7 signs and then its count.
        fields = [*(signs & 127).unflatten(-1, (-1, 4)).unbind(-1), counts]
        words = torch.stack([fields[n] >> n | fields[n + 1] << 7 - n for n in range(4)], -1)
        if self.bits == 2:
            return torch.cat([low.view_as(words), words], -1).flatten(-2)
        return torch.cat([low, words.flatten(-2)], -1)

    def _taken_apart(self, blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Undoes `_laid_out`, but leaves out an eighth sign that follows from the others."""
        match self.name:
            case "IQ2_S":
                low, signs, high, counts = blocks.split([32, 32, 8, 8], -1)
                high = tensor.unpack(high, 2)
            case "IQ3_S":
                low, high, signs, counts = blocks.split([64, 8, 32, 4], -1)
                high = tensor.unpack(high, 1)
            case "IQ2_XS":
                low, rest, counts = blocks[..., :64:2], blocks[..., 1:64:2], blocks[..., 64:]
                high, signs = rest & 1, rest >> 1
            case _:
                if self.bits == 2:
                    low, words = blocks.unflatten(-1, (-1, 8)).chunk(2, -1)
                else:
                    low, words = blocks[..., :64], blocks[..., 64:].unflatten(-1, (-1, 4))
                later = (words[..., n - 1] >> 8 - n | words[..., n] << n for n in (1, 2, 3))
                return low.int(), torch.stack([words[..., 0], *later], -1) & 127, words[..., 3] >> 4
        return low.int() | high.int() << 8, signs, tensor.unpack(counts, 4)


@dataclass(frozen=True)
class Points(Packed):
    """`scales` has a number for each block, and `packed` its other bytes, as a file has them."""

    scheme: CodebookGrid

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.scales.shape[:-1], self.scales.shape[-1] * SUPER_BLOCK])

    def dequantize(self) -> Tensor:
        return self.scheme.decoded(self.packed, self.scales)

    def parts(self, name: str) -> dict[str, Tensor]:
        return {f"{name}/codes": self.packed, f"{name}/scales": self.scales}


CODEBOOK_GRIDS = {
    grid.name: grid
    for grid in (
        CodebookGrid("IQ2_XXS", 2, 32, 66, 3.45, 8),
        CodebookGrid("IQ2_XS", 2, 16, 74, 4.0, 8),
        CodebookGrid("IQ2_S", 2, 16, 82, 4.75, 8, has_even_signs=False),
        CodebookGrid("IQ3_XXS", 3, 32, 98, 6.4, 4),
        CodebookGrid("IQ3_S", 3, 32, 110, 8.7, 1, has_even_signs=False),
    )
}


class _Codebook(NamedTuple):
    points: Tensor  # [points, magnitudes]
    magnitudes: list[float]  # that occur, from the least. They are almost evenly spaced.
    pairs: Tensor  # [2, pairs]: the places of two magnitudes in a point, or of one twice
    terms: Tensor  # what each point multiplies the terms of a cost by: [terms, points]
    signs: Tensor  # [bytes, 8]: the 1 and -1 that a stored byte stands for


@functools.cache
@torch.inference_mode(False)
def _codebook(grid: CodebookGrid, device: torch.device) -> _Codebook:
    (kind := getattr(gguf.quants, grid.name)).init_grid()
    points = torch.tensor(kind.grid[0, 0])
    first, second = pairs = torch.triu_indices(points.shape[1], points.shape[1])
    products = points[:, first] * points[:, second] * (1 + (first != second))
    terms = torch.cat([-2 * points, products], 1).T.contiguous()
    signs = 1 - 2.0 * tensor.unpack(torch.arange(256).to(torch.uint8)[:, None], 1)
    if grid.has_even_signs:
        signs[:, -1] = signs[:, :-1].prod(1)
    magnitudes = points.unique().tolist()
    return _Codebook(points.to(device), magnitudes, *(t.to(device) for t in (pairs, terms, signs)))


def _cheapest(terms: Tensor, factors: Tensor) -> Tensor:
    """Returns `(terms @ factors).argmin(1)`.

    A CPU finds the least value many times faster than its place. So it first finds the best lane,
    and then the place in that.
    """
    numbers = []
    for part in terms.split(_AT_ONCE[terms.device.type] // factors.shape[1]):
        scores = (part @ factors).view(len(part), -1, _LANES)
        lanes = scores.amin(1).min(1).indices
        inside = scores.take_along_dim(lanes[:, None, None], 2)[..., 0].min(1).indices
        numbers.append(lanes.add_(inside, alpha=_LANES))
    return torch.cat(numbers)
