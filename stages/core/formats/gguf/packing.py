"""Lays out the bytes of each block as a GGUF file holds them, and reads them again."""

import torch
from torch import Tensor

from stages.core.formats.gguf.codebooks import CodebookGrid, Points
from stages.core.formats.gguf.grids import OF_SCHEME, BlockGrid, Blocks
from stages.core.quant.tensor import QuantizedTensor


def of_even_codes(weight: QuantizedTensor) -> Blocks:
    """Returns the same codes in blocks of 32, in which a longer group repeats its scale.

    A zero point becomes a base in fp16, which moves a level by at most 0.004 of a step.
    """
    grid, numbers = OF_SCHEME[weight.scheme.bits, weight.scheme.symmetric], [weight.scales]
    if weight.zero_points is not None:
        numbers.append((-weight.scales.float() * weight.zero_points).half())
    scales = torch.stack(numbers, -1).repeat_interleave(weight.scheme.group_size // grid.block, -2)
    return Blocks(weight.packed, scales.flatten(-2), None, grid)


def rows(weight: Blocks | Points) -> Tensor:
    """Returns the bytes of each row: [rows, bytes]."""
    if isinstance(weight, Points):
        scales = weight.scales.contiguous()[..., None].view(torch.uint8)
        rest = torch.unflatten(weight.packed, -1, (scales.shape[-2], -1))
        return torch.cat([scales, rest], -1).flatten(-2)
    grid = weight.scheme
    codes = weight.codes().unflatten(-1, (-1, grid.block))
    numbers = weight.scales.unflatten(-1, (codes.shape[-2], -1))
    if weight.multiples is None:
        high = [_fields(codes >> 4, 1, 1)] if grid.bits == 5 else []
        low = codes ^ 0x80 if grid.bits == 8 else _fields(codes, 4, 16)
        return torch.cat([numbers.contiguous().view(torch.uint8), *high, low], -1).flatten(-2)

    units = _with_bases_negated(numbers).view(torch.uint8)
    counts = weight.multiples.unflatten(-1, (codes.shape[-2], -1)).view(torch.uint8)
    lifted = counts + 32  # A signed one of 6 bits is stored from 0 up.
    match grid.name:
        case "Q2_K":
            parts = [_fields(counts, 4, 1), _fields(codes, 2, 32), units]
        case "Q3_K":
            steps = [_fields(lifted, 4, 8), _fields(lifted >> 4, 2, 4)]
            parts = [_fields(codes >> 2, 1, 32), _fields(codes, 2, 32), *steps, units]
        case "Q4_K":
            parts = [units, _in_six_bits(counts), _fields(codes, 4, 32)]
        case "Q5_K":
            parts = [units, _in_six_bits(counts), _fields(codes >> 4, 1, 32), _fields(codes, 4, 32)]
        case "Q6_K":
            parts = [_fields(codes, 4, 64), _fields(codes >> 4, 2, 32), counts, units]
        case _:
            parts = [
                units,
                _fields(lifted >> 4, 2, 1),
                _fields(lifted, 4, 1),
                _fields(codes, 4, 16),
            ]
    return torch.cat(parts, -1).flatten(-2)


def decoded(held: Tensor, grid: BlockGrid | CodebookGrid) -> Tensor:
    """Returns the weight in fp32, given what `rows` gave."""
    blocks, counts = held.unflatten(-1, (-1, grid.block_bytes)), None
    if isinstance(grid, CodebookGrid):
        scales = blocks[..., :2].flatten().clone().view(torch.float16).view(blocks.shape[:-1])
        return grid.decoded(blocks[..., 2:].flatten(-2), scales)
    match grid.name:
        case "Q2_K":
            steps, low, units = blocks.split([16, 64, 4], -1)
            codes, counts = _values(low, 2, 32), _values(steps, 4, 1)
        case "Q3_K":
            high, low, steps, high_steps, units = blocks.split([32, 64, 8, 4, 2], -1)
            codes = _values(low, 2, 32) | _values(high, 1, 32) << 2
            counts = (_values(steps, 4, 8) | _values(high_steps, 2, 4) << 4) - 32
        case "Q4_K":
            units, steps, low = blocks.split([4, 12, 128], -1)
            codes, counts = _values(low, 4, 32), _of_six_bits(steps)
        case "Q5_K":
            units, steps, high, low = blocks.split([4, 12, 32, 128], -1)
            codes, counts = _values(low, 4, 32) | _values(high, 1, 32) << 4, _of_six_bits(steps)
        case "Q6_K":
            low, high, counts, units = blocks.split([128, 64, 16, 2], -1)
            codes = _values(low, 4, 64) | _values(high, 2, 32) << 4
        case "IQ4_XS":
            units, high_steps, steps, low = blocks.split([2, 2, 4, 128], -1)
            codes = _values(low, 4, 16)
            counts = (_values(steps, 4, 1) | _values(high_steps, 2, 1) << 4) - 32
        case "Q8_0":
            units, low = blocks.split([2, 32], -1)
            codes = low ^ 0x80
        case _:
            units, high, low = blocks.split([2 + 2 * grid.has_base, 4 * (grid.bits - 4), 16], -1)
            codes = _values(low, 4, 16)
            codes = codes | _values(high, 1, 1) << 4 if grid.bits == 5 else codes
    numbers = units.flatten().clone().view(torch.float16).view(*units.shape[:-1], -1)
    if counts is None:
        return grid.decoded(codes.flatten(-2), numbers.flatten(-2), None)
    multiples = counts.flatten(-2).contiguous().view(torch.int8)
    return grid.decoded(codes.flatten(-2), _with_bases_negated(numbers).flatten(-2), multiples)


def _with_bases_negated(numbers: Tensor) -> Tensor:
    """In a block of 256, the file subtracts its bases."""
    return torch.cat([numbers[..., :1], -numbers[..., 1:]], -1)


def _values(fields: Tensor, bits: int, stride: int) -> Tensor:
    """Undoes `_fields`."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=fields.device)[:, None]
    return (torch.unflatten(fields, -1, (-1, 1, stride)) >> shifts & (1 << bits) - 1).flatten(-3)


def _fields(values: Tensor, bits: int, stride: int) -> Tensor:
    """Packs the lowest `bits` of each value. Those that share a byte lie `stride` apart."""
    count = 8 // bits
    grouped = torch.unflatten(values, -1, (-1, count, stride)) & (1 << bits) - 1
    shifts = bits * torch.arange(count, dtype=torch.uint8, device=values.device)[:, None]
    return (grouped << shifts).sum(-2, dtype=torch.uint8).flatten(-2)


def _in_six_bits(counts: Tensor) -> Tensor:
    """Packs 8 steps and 8 bases. The last four of each fill the gaps that the first four leave."""
    (steps, late_steps), (bases, late_bases) = (counts[..., n::2].chunk(2, -1) for n in (0, 1))
    low = late_steps & 15 | late_bases << 4
    return torch.cat([steps | late_steps >> 4 << 6, bases | late_bases >> 4 << 6, low], -1)


def _of_six_bits(fields: Tensor) -> Tensor:
    """Undoes `_in_six_bits`."""
    steps, bases, low = fields.chunk(3, -1)
    late = low & 15 | steps >> 6 << 4, low >> 4 | bases >> 6 << 4
    pairs = torch.stack([steps & 63, bases & 63], -1), torch.stack(late, -1)
    return torch.cat(pairs, -2).flatten(-2)
