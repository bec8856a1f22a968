"""Rounds a weight matrix so that later roundings make up for earlier ones.

With E the error, H the second moment of the layer's inputs and G that of the gradients at its
outputs, the loss is `trace(Eᵀ G E H)`. GPTQ (Frantar et al., arXiv 2210.17323) takes G to be the
identity and passes errors along rows. With G they pass down columns too (Tseng et al.,
arXiv 2505.22988). Both are written in their LDL form (Chee et al., arXiv 2307.13304), which needs
no inverse.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from stages.core.quant import grids
from stages.core.quant.gptq import hessian
from stages.core.quant.gptq.hessian import LDL
from stages.core.quant.grids import TOP, Grid, Rounded
from stages.core.quant.tensor import Scheme

_BANDS = 16
_TILE_WIDTH = {"cpu": 32, "cuda": 64}


def round_on_best_grid(
    weight: Tensor, scheme: Scheme, inputs: LDL, outputs: Callable[[Grid], LDL]
) -> Rounded:
    """Returns the codes and grid of `weight`. `outputs` gives the rows' factors for that grid."""
    groups = weight.reshape(len(weight), -1, scheme.group_size)
    grid = grids.search(groups, inputs.pivots.view(groups.shape[1:]), scheme.symmetric)
    step, low = (part.expand_as(groups).flatten(1) for part in (grid.step, grid.low))
    codes = round_with_feedback(weight, step, low, inputs, outputs(grid))
    return Rounded(codes.to(torch.int8).view_as(groups), grid, weight.shape)


def round_with_feedback(
    weight: Tensor, step: Tensor, low: Tensor, inputs: LDL, outputs: LDL
) -> Tensor:
    """Returns whole numbers from `low` to `low + TOP` that, times `step`, stand in for `weight`.

    `weight`, `step`, `low` and the result are all [outputs, inputs].
    """
    planes = torch.stack(
        [hessian.permuted(one, outputs.order, inputs.order) for one in (weight, step, low)]
    )
    codes = _round_matrix(planes, outputs.upper.T, inputs.upper)
    return hessian.permuted(codes, outputs.order.argsort(), inputs.order.argsort())


def _round_matrix(planes: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """A tile waits for those above it and to its left, so an anti-diagonal is rounded at once.

    Rows in one band of tiles do not make up for each other, which loses about 1/_BANDS of the gain
    from G and saves most of the steps.
    """
    _, rows, columns = planes.shape
    height, width = -(-rows // _BANDS), _TILE_WIDTH[planes.device.type]
    below, beside = -rows % height, -columns % width
    tall, wide = (rows + below) // height, (columns + beside) // width
    planes = pad(planes, (0, beside, 0, below), value=1.0)  # Padding rounds without error.
    tiles = planes.view(3, tall, height, wide, width)
    down = _between_bands(pad(down, (0, below, 0, below)), height)  # [tall, height, rows]
    across = pad(across.T, (0, beside, 0, beside)).reshape(wide, width, -1)
    own = across.view(wide, width, wide, width).diagonal(0, 0, 2).permute(2, 1, 0)
    # Tile columns are listed from the right, which makes those of an anti-diagonal one slice.
    across, own = across.flip(0), own.flip(0)

    codes, errors = planes.new_zeros(2, tall, height, wide, width)
    passed = planes.new_zeros(wide, width, tall, height)  # (errors · across)ᵀ of finished tiles
    for diagonal in range(tall + wide - 1):
        first, last = max(0, diagonal - wide + 1), min(tall - 1, diagonal)
        i = torch.arange(first, last + 1, device=planes.device)
        j, bands = diagonal - i, slice(first, last + 1)
        strips = slice(wide - 1 - diagonal + first, wide - diagonal + last)
        reach = diagonal - first
        left = errors[bands, :, :reach].flatten(2) @ across[strips, :, : reach * width].mT
        above = down[bands, :, : last * height] @ passed[strips, :, :last].flatten(2).mT
        tile = tiles[:, i, :, j].transpose(0, 1)
        code, error = _round_tiles(tile, tile[0] + left + above, own[strips])
        codes[i, :, j], errors[i, :, j] = code, error
        passed[wide - 1 - j, :, i] = left.baddbmm_(error, own[strips]).mT
    return torch.as_tensor(codes).view(planes.shape[1:])[:rows, :columns]


def _between_bands(down: Tensor, height: int) -> Tensor:
    """The block form of a unit lower triangular factor: its diagonal blocks become the identity."""
    bands = down.reshape(-1, height, len(down))
    own = bands.view(len(bands), height, len(bands), height).diagonal(0, 0, 2).permute(2, 0, 1)
    solved: Tensor = torch.linalg.solve_triangular(own, bands, upper=False, unitriangular=True)
    return solved.contiguous()


def _round_tiles(planes: Tensor, wanted: Tensor, across: Tensor) -> tuple[Tensor, Tensor]:
    """GPTQ's loop over columns, for a batch of tiles. Returns their codes and errors."""
    weights, steps, lows = planes.permute(0, 3, 1, 2).contiguous()  # each [width, tiles, height]
    wanted = wanted.permute(2, 0, 1).contiguous()
    shares = across.permute(1, 2, 0)[..., None].contiguous()
    codes, errors = torch.empty_like(wanted), torch.empty_like(wanted)
    for value, weight, step, low, high, code, error, share in zip(
        wanted, weights, steps, lows, lows + TOP, codes, errors, shares, strict=True
    ):
        torch.div(value, step, out=code).round_().clamp_(low, high)
        wanted.addcmul_(share, torch.addcmul(weight, code, step, value=-1, out=error))
    return codes.permute(1, 2, 0), errors.permute(1, 2, 0)
