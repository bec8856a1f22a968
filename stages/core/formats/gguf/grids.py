"""llama.cpp's grids. A weight is `step · level + base`, with a step and any base for each group.

In a block of 32 these are numbers in fp16. In a block of 256 they are whole multiples of such
numbers, which the block's groups share.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from stages.core.formats.gguf.codebooks import CODEBOOK_GRIDS, CodebookGrid
from stages.core.formats.gguf.ggml_grid import SUPER_BLOCK, GgmlGrid
from stages.core.quant import tensor
from stages.core.quant.grid import Levels, Packed, storable

_UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# By a code's bits, the first and the last share of a group's span that its levels are tried at.
_SHARES = {2: (1, 0.6), 3: (1.08, 0.74), 4: (1.06, 0.86), 5: (1.06, 0.93), 6: (1.06, 0.97)}
_SHIFTS = (-1 / 3, 0, 1 / 3)  # of a base, in steps
_ELEMENTS_AT_ONCE = {"cpu": 2**19, "cuda": 2**26}


@dataclass(frozen=True)
class BlockGrid(GgmlGrid["Blocks"]):
    """Its levels are the step, any base, and in a block of 256 the unit of each."""

    has_base: bool = False
    multiples: tuple[int, int] | None = None  # the least and the most units in a step

    @property
    def block(self) -> int:
        return SUPER_BLOCK if self.multiples else self.group_size

    @property
    def is_uneven(self) -> bool:
        """Whether its levels lie closer together near 0."""
        return self.name.startswith("IQ")

    @property
    def ends(self) -> tuple[int, int]:
        """The lowest and the highest level."""
        lowest = 0 if self.has_base else -(1 << self.bits - 1)
        if self.bits == 8:  # Some of llama.cpp's kernels negate the codes.
            return -127, 127
        return (_UNEVEN[0], _UNEVEN[-1]) if self.is_uneven else (lowest, lowest + 2**self.bits - 1)

    def shared(self, groups: Tensor, costs: Tensor) -> Levels:
        if not self.multiples:
            return ()
        count, (first, last) = self.block // self.group_size, _SHARES[self.bits]
        steps, centres = self._spanning(groups)
        steps = steps * (3 * first + last) / 4
        wanted = [steps, centres - steps * self.ends[1] / 2][: 1 + self.has_base]
        furthest = max(self.multiples, key=abs)
        extremes = (_extreme(part[..., 0].unflatten(-1, (-1, count))) for part in wanted)
        units = [_signed(extreme / furthest) for extreme in extremes]
        units[1:] = [-unit.abs() for unit in units[1:]]
        return [unit.repeat_interleave(count, -2) for unit in units]

    def fit(self, groups: Tensor, costs: Tensor, shared: Levels, count: int) -> Levels:
        tried = self._candidates(groups, shared)
        rows = max(1, _ELEMENTS_AT_ONCE[groups.device.type] // (costs.numel() * len(tried[0])))
        parts = zip(groups.split(rows), *(part.split(rows, 1) for part in tried), strict=True)
        missed = (self.rounder(levels)(values).sub_(values) for values, *levels in parts)
        errors = torch.cat([part.square_().mul_(costs).sum(-1, keepdim=True) for part in missed], 1)
        chosen = errors.topk(min(count, len(errors)), 0, largest=False).indices
        best = [part.gather(0, chosen) for part in tried]
        return [*best, *(unit.expand_as(best[0]) for unit in shared)]

    def rounder(self, levels: Levels) -> Callable[[Tensor], Tensor]:
        step = levels[0]
        if self.has_base:
            return lambda values: (
                self._nearest((values - levels[1]) / step).mul_(step).add_(levels[1])
            )
        return lambda values: self._nearest(values / step).mul_(step)

    def pack(self, groups: Tensor, levels: Levels) -> "Blocks":
        count = 1 + self.has_base
        numbers, units = torch.cat(list(levels[:count]), -1), levels[count:]
        nearest = self._nearest((groups - levels[1] if self.has_base else groups) / levels[0])
        if self.is_uneven:
            codes = torch.bucketize(nearest, _tables(groups.device)[0])
        else:
            codes = nearest if self.has_base else nearest + (1 << self.bits - 1)
        packed, multiples = tensor.pack(codes.flatten(-2).to(torch.uint8), self.bits), None
        if units:
            multiples = (
                (numbers / (numbers := torch.cat(list(units), -1))).round().flatten(-2).char()
            )
            numbers = numbers[..., :: self.block // self.group_size, :]
        return Blocks(packed, numbers.flatten(-2).half(), multiples, self)

    def decoded(self, codes: Tensor, scales: Tensor, multiples: Tensor | None) -> Tensor:
        """Returns the weight in fp32, given the parts of `Blocks` with the codes unpacked."""
        codes = torch.unflatten(codes, -1, (-1, self.group_size))
        numbers = scales.float().unflatten(-1, (-1, 1 + self.has_base))
        if multiples is not None:
            numbers = numbers.repeat_interleave(self.block // self.group_size, -2)
            numbers = numbers * multiples.view_as(numbers)
        if self.has_base:
            return codes.float().mul_(numbers[..., :1]).add_(numbers[..., 1:]).flatten(-2)
        if self.is_uneven:
            return _tables(codes.device)[0][codes.int()].mul_(numbers).flatten(-2)
        return codes.float().sub_(1 << self.bits - 1).mul_(numbers).flatten(-2)

    def take_parts(self, stored: dict[str, Tensor], name: str) -> "Blocks":
        packed, scales = stored.pop(f"{name}/codes"), stored.pop(f"{name}/scales")
        return Blocks(packed, scales, stored.pop(f"{name}/multiples", None), self)

    def _nearest(self, exact: Tensor) -> Tensor:
        """Returns the nearest level. It may overwrite `exact`."""
        if not self.is_uneven:
            return exact.round_().clamp_(*self.ends)
        halves = exact.mul_(2).clamp_(-256, 255).add_(256).int()
        return _tables(exact.device)[1].index_select(0, halves.flatten()).view(exact.shape)

    def _spanning(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the step at which the levels just reach a group's ends, and its centre."""
        least, most = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        if not self.has_base:
            return torch.where(most > -least, most, least) / self.ends[0], least
        least = least.clamp(max=0) if self.multiples else least  # Such a base cannot be positive.
        return (most - least) / self.ends[1], (most + least) / 2

    def _candidates(self, groups: Tensor, shared: Levels) -> list[Tensor]:
        """Returns steps, and any bases, that can be stored: each [candidates, rows, groups, 1]."""
        shares, shifts = _trials(self, groups.device)
        spanning, centres = self._spanning(groups)
        steps = shares * spanning
        if self.multiples:
            counts = (steps / shared[0]).round_().clamp_(*self.multiples)
            steps = counts.masked_fill_(counts == 0, 1).mul_(shared[0])
        else:
            steps = _signed(steps)
        if not self.has_base:
            return [steps]
        bases = centres + steps * (shifts - self.ends[1] / 2)
        if self.multiples:
            return [
                steps,
                (bases / shared[1]).round_().clamp_(0, self.multiples[1]).mul_(shared[1]),
            ]
        return [steps, bases.half().float()]


@dataclass(frozen=True)
class Blocks(Packed):
    """`scales` has a number for each block, and `multiples` one for each group: or two, in turn."""

    multiples: Tensor | None  # int8
    scheme: BlockGrid

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.packed.shape[:-1], 8 * self.packed.shape[-1] // self.scheme.bits])

    def codes(self) -> Tensor:
        """Returns the codes, as uint8 in the weight's shape. 0 is the lowest."""
        return tensor.unpack(self.packed, self.scheme.bits)

    def dequantize(self) -> Tensor:
        return self.scheme.decoded(self.codes(), self.scales, self.multiples)

    def parts(self, name: str) -> dict[str, Tensor]:
        tensors = {"codes": self.packed, "scales": self.scales, "multiples": self.multiples}
        return {f"{name}/{key}": part for key, part in tensors.items() if part is not None}


_BLOCK_GRIDS = {
    grid.name: grid
    for grid in (
        BlockGrid("Q2_K", 2, 16, 84, 4.3, True, (1, 15)),
        BlockGrid("Q3_K", 3, 16, 110, 8.0, False, (-32, 31)),
        BlockGrid("IQ4_XS", 4, 32, 136, 15.5, False, (-32, 31)),
        BlockGrid("IQ4_NL", 4, 32, 18, 15.7),
        BlockGrid("Q4_0", 4, 32, 18, 14.2),
        BlockGrid("Q4_K", 4, 32, 144, 16.2, True, (1, 63)),
        BlockGrid("Q4_1", 4, 32, 20, 16.2, True),
        BlockGrid("Q5_0", 5, 32, 22, 28.7),
        BlockGrid("Q5_K", 5, 32, 176, 33.1, True, (1, 63)),
        BlockGrid("Q5_1", 5, 32, 24, 33.4, True),
        BlockGrid("Q6_K", 6, 16, 210, 68.0, False, (-128, 127)),
        BlockGrid("Q8_0", 8, 32, 34, 220.0),
    )
}
GRIDS: dict[str, BlockGrid | CodebookGrid] = {**CODEBOOK_GRIDS, **_BLOCK_GRIDS}
# The grids that hold the codes of an even `Scheme` as they are, by those codes' bits and symmetry.
OF_SCHEME = {
    (4, True): _BLOCK_GRIDS["Q4_0"],
    (4, False): _BLOCK_GRIDS["Q4_1"],
    (8, True): _BLOCK_GRIDS["Q8_0"],
}


def _extreme(values: Tensor) -> Tensor:
    return values.gather(-1, values.abs().argmax(-1, keepdim=True))


def _signed(scales: Tensor) -> Tensor:
    """Returns the nearest numbers that fp16 holds exactly, apart from 0."""
    return storable(scales.abs()).copysign(scales)


@functools.cache
@torch.inference_mode(False)
def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the uneven levels, and the one nearest to each half unit from -128 up."""
    levels, middles = torch.tensor(_UNEVEN).float(), torch.arange(-256, 256) / 2 + 0.25
    nearest = levels[(middles[:, None] - levels).abs().argmin(1)]
    return levels.to(device), nearest.to(device)


@functools.cache
@torch.inference_mode(False)
def _trials(grid: BlockGrid, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns each candidate's share of the spanning step, and the shift of its base."""
    count = 2 if grid.bits == 8 else 6 if grid.has_base else 8 if grid.is_uneven else 12
    shares = torch.linspace(*_SHARES.get(grid.bits, (1.02, 1)), count)
    if grid.is_uneven:  # A group's largest weight may go to either end.
        shares = torch.cat([shares, shares * grid.ends[0] / grid.ends[1]])
    pairs = torch.cartesian_prod(shares, torch.tensor(_SHIFTS if grid.has_base else (0.0,)))
    return pairs[:, 0, None, None, None].to(device), pairs[:, 1, None, None, None].to(device)
