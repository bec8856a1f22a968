"""Lays out the bytes of each block as a GGUF file holds them."""

import torch
from torch import Tensor

from stages.core.formats.gguf.grids import OF_SCHEME, Blocks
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


def rows(weight: Blocks) -> Tensor:
    """Returns the bytes of each row: [rows, bytes]."""
    grid = weight.scheme
    codes = weight.codes().unflatten(-1, (-1, grid.block))
    numbers = weight.scales.unflatten(-1, (codes.shape[-2], -1))
    if weight.multiples is None:
        high = [_fields(codes >> 4, 1, 1)] if grid.bits == 5 else []
        low = codes ^ 0x80 if grid.bits == 8 else _fields(codes, 4, 16)
        return torch.cat([numbers.contiguous().view(torch.uint8), *high, low], -1).flatten(-2)

    signs = torch.tensor([1, -1][: numbers.shape[-1]])  # The file subtracts its bases.
    units = (numbers * signs).view(torch.uint8)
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


def _fields(values: Tensor, bits: int, stride: int) -> Tensor:
    """Packs the lowest `bits` of each value. Those that share a byte lie `stride` apart."""
    count = 8 // bits
    grouped = torch.unflatten(values, -1, (-1, count, stride)) & (1 << bits) - 1
    shifts = bits * torch.arange(count, dtype=torch.uint8)[:, None]
    return (grouped << shifts).sum(-2, dtype=torch.uint8).flatten(-2)


def _in_six_bits(counts: Tensor) -> Tensor:
    """Packs 8 steps and 8 bases. The last four of each fill the gaps that the first four leave."""
    (steps, late_steps), (bases, late_bases) = (counts[..., n::2].chunk(2, -1) for n in (0, 1))
    low = late_steps & 15 | late_bases << 4
    return torch.cat([steps | late_steps >> 4 << 6, bases | late_bases >> 4 << 6, low], -1)
