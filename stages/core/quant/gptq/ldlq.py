"""Rounds weight matrices so that later roundings make up for earlier ones.

With E the error, H the second moment of the layer's inputs and G that of the gradients at its
outputs, the loss is `trace(Eᵀ G E H)`. GPTQ (Frantar et al., arXiv 2210.17323) takes G to be the
identity and passes errors along rows. With G they pass down columns too (Tseng et al.,
arXiv 2505.22988). Both are written in their LDL form (Chee et al., arXiv 2307.13304), which needs
no inverse.

A matrix is cut into tiles. A tile waits for those above it and to its left, so an anti-diagonal is
rounded at once, for all layers that share an input. Nothing here waits for the device.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from stages.core.quant import grids
from stages.core.quant.gptq.hessian import LDL
from stages.core.quant.grids import TOP, Grid, Rounded
from stages.core.quant.tensor import Scheme

# Rows in one band of tiles do not make up for each other. That loses about 1/_BANDS of the gain
# from G, and saves most of the steps.
_BANDS = 16
_TILE_WIDTH = {"cpu": 32, "cuda": 64}
_WIDEST_GROUP_TILE = 128
_FINALISTS = 4  # the grids of a group that are tried with feedback

_View = Callable[[Tensor], Tensor]  # takes the present anti-diagonal out of any tiled tensor


class _Tiles(NamedTuple):
    """The tiles of one anti-diagonal."""

    weights: Tensor  # [tiles, height, width]
    shift: Tensor  # what makes up for the errors of earlier tiles
    across: Tensor  # each one's own part of the inputs' factor, [tiles, width, width]
    settling: Tensor  # the inverse of that


_Rounder = Callable[[_View, _Tiles], tuple[Tensor, Tensor]]  # gives their codes and errors


def group_to_keep(scheme: Scheme) -> int:
    """Returns how many neighbouring inputs `hessian.ldl` should keep together for this scheme."""
    return scheme.group_size if scheme.group_size <= _WIDEST_GROUP_TILE else 1


def round_layers(
    weights: Sequence[Tensor], scheme: Scheme, inputs: LDL, outputs: Sequence[LDL] = ()
) -> list[Rounded]:
    """Returns the codes and grids of layers that read the same input.

    Without `outputs`, rows do not make up for each other. If `inputs` keeps each group together,
    its grid is chosen in its turn, for the values that the earlier errors have left it with.
    """
    size, bands = scheme.group_size, _Bands([len(one) for one in weights], outputs)
    whole = torch.cat(list(weights))
    if inputs.group == size:
        costs = inputs.pivots[inputs.order].view(-1, size).repeat(bands.count, 1, 1, 1)
        step, low = whole.new_empty(2, bands.count, bands.height, costs.shape[2], 1)

        def on_best_grid(of: _View, tiles: _Tiles) -> tuple[Tensor, Tensor]:
            code, error, found = _round_on_best_grid(tiles, of(costs), scheme)
            of(step).copy_(found.step)
            of(low).copy_(found.low)
            return code, error

        codes = _round_matrix(whole, on_best_grid, size, inputs, bands)
        places = inputs.order[::size].argsort()
        grid = Grid(bands.restored(step)[:, places], bands.restored(low)[:, places])
    else:
        groups, costs = whole.view(len(whole), -1, size), inputs.pivots.view(-1, size)
        grid = grids.search(groups, costs, scheme.symmetric, scheme.top)
        step, low = (part.expand_as(groups).flatten(1) for part in (grid.step, grid.low))
        codes = _round_on_grid(whole, step, low, scheme.top, inputs, bands)
    codes = codes.to(torch.int8 if scheme.bits < 8 else torch.int16).view(len(whole), -1, size)
    parts = (one.split(bands.rows) for one in (codes, grid.step, grid.low))
    return [
        Rounded(own, Grid(step, low), weight.shape)
        for weight, own, step, low in zip(weights, *parts, strict=True)
    ]


def round_with_feedback(
    weight: Tensor, step: Tensor, low: Tensor, inputs: LDL, outputs: LDL
) -> Tensor:
    """Returns whole numbers from `low` to `low + TOP` that, times `step`, stand in for `weight`.

    `weight`, `step`, `low` and the result are all [outputs, inputs].
    """
    return _round_on_grid(weight, step, low, TOP, inputs, _Bands([len(weight)], [outputs]))


class _Bands:
    """Deals the rows of stacked layers into bands, so that each has its share of each layer."""

    def __init__(self, rows: list[int], outputs: Sequence[LDL]) -> None:
        self.rows, self.count = rows, _BANDS if outputs else 1
        self.heights = [-(-one // self.count) for one in rows]
        self.height = sum(self.heights)
        self.downs = [self._between(*pair) for pair in zip(outputs, self.heights, strict=False)]
        self._places: Tensor | slice = slice(None)  # of each row, among those of all bands
        if outputs:
            slots = torch.arange(self.count * self.height, device=outputs[0].order.device)
            own = slots.view(self.count, -1).split(self.heights, 1)
            pairs = zip(own, outputs, strict=True)
            self._places = torch.cat([one.flatten()[ldl.order.argsort()] for one, ldl in pairs])

    def tiled(self, matrix: Tensor, columns: Tensor, width: int, padding: float = 0) -> Tensor:
        """Returns [bands, height, tiles in a band, width], with the columns in this order."""
        wide = -(-len(columns) // width)
        tiles = matrix.new_full((self.count * self.height, wide * width), padding)
        tiles[self._places, : len(columns)] = matrix.gather(1, columns.expand_as(matrix))
        return tiles.view(self.count, self.height, wide, width)

    def restored(self, tiles: Tensor) -> Tensor:
        """Returns [bands, height, ...] as the layers' rows."""
        return tiles.flatten(0, 1)[self._places]

    def _between(self, outputs: LDL, height: int) -> Tensor:
        """The block form of the rows' factor, [bands, height, rows]: a band's own part is 1."""
        lacking = self.count * height - len(outputs.upper)
        bands = pad(outputs.upper.T, (0, lacking, 0, lacking)).reshape(self.count, height, -1)
        own = bands.unflatten(2, (self.count, height)).diagonal(0, 0, 2).permute(2, 0, 1)
        return _inverse(own.mT).mT @ bands


def _round_on_grid(
    weight: Tensor, step: Tensor, low: Tensor, top: int, inputs: LDL, bands: _Bands
) -> Tensor:
    width = _TILE_WIDTH[weight.device.type]
    steps, lows = bands.tiled(step, inputs.order, width, 1), bands.tiled(low, inputs.order, width)

    def on_grid(of: _View, tiles: _Tiles) -> tuple[Tensor, Tensor]:
        code, error, _ = _round_tiles(tiles, Grid(of(steps)[None], of(lows)[None]), top)
        return code[0], error[0]

    return _round_matrix(weight, on_grid, width, inputs, bands)


def _round_on_best_grid(
    tiles: _Tiles, costs: Tensor, scheme: Scheme
) -> tuple[Tensor, Tensor, Grid]:
    """Rounds tiles that are one group wide. `costs` are their pivots, [tiles, 1, width].

    The finalists suit where the values would end if they needed no rounding. Feedback within a tile
    moves the values further, so each is then tried in earnest.
    """
    settled = tiles.weights.baddbmm(tiles.shift, tiles.settling).transpose(0, 1).contiguous()
    found = grids.finalists(settled, costs[:, 0], scheme.symmetric, scheme.top, _FINALISTS)
    step, low = found.step.transpose(1, 2), found.low.transpose(1, 2)
    code, error, moved = _round_tiles(tiles, Grid(step, low), scheme.top)
    missed = moved.addcmul_(code, step, value=-1).square_().mul_(costs).sum(-1, keepdim=True)
    best = missed.min(0, keepdim=True).indices
    code, error, step, low = (one.take_along_dim(best, 0)[0] for one in (code, error, step, low))
    return code, error, Grid(step, low)


def _round_matrix(
    weight: Tensor, rounder: _Rounder, width: int, inputs: LDL, bands: _Bands
) -> Tensor:
    """Returns the codes. Padding is 0, which rounds without error."""
    tiles = bands.tiled(weight, inputs.order, width)  # Each tile gives way to its codes.
    tall, _, wide, _ = tiles.shape
    beside = wide * width - weight.shape[1]
    across = pad(inputs.upper.T, (0, beside, 0, beside)).reshape(wide, width, -1)
    own = across.view(wide, width, wide, width).diagonal(0, 0, 2).permute(2, 1, 0)
    # Tile columns are listed from the right, which makes those of an anti-diagonal one slice.
    across, own = across.flip(0), own.flip(0)
    settling = _inverse(own)

    errors = torch.zeros_like(tiles)
    # For each layer, (errors · across)ᵀ of its finished tiles.
    passed = [tiles.new_zeros(wide, width, tall, down.shape[1]) for down in bands.downs]
    for diagonal in range(tall + wide - 1):
        first, last = max(0, diagonal - wide + 1), min(tall - 1, diagonal)
        rows = slice(first, last + 1)
        strips = slice(wide - 1 - diagonal + first, wide - diagonal + last)
        of = partial(_anti_diagonal, first=first, last=last, number=diagonal)
        reach = diagonal - first
        shift = left = errors[rows, :, :reach].flatten(2) @ across[strips, :, : reach * width].mT
        if passed:
            above = [
                down[rows, :, : last * down.shape[1]] @ done[strips, :, :last].flatten(2).mT
                for down, done in zip(bands.downs, passed, strict=True)
            ]
            shift = left + torch.cat(above, 1)
        present = _Tiles(of(tiles).contiguous(), shift, own[strips], settling[strips])
        code, error = rounder(of, present)
        of(tiles).copy_(code)
        of(errors).copy_(error)
        if passed:
            parts = left.baddbmm_(of(errors), own[strips]).split(bands.heights, 1)
            for done, part in zip(passed, parts, strict=True):
                done[strips, :, rows].diagonal(0, 0, 2).copy_(part.permute(2, 1, 0))
    codes = bands.restored(tiles).flatten(1)
    return codes.gather(1, inputs.order.argsort().expand_as(weight))


def _inverse(uppers: Tensor) -> Tensor:
    """Returns the inverse of each unit upper triangular matrix."""
    identity = torch.eye(uppers.shape[-1], dtype=uppers.dtype, device=uppers.device)
    return torch.as_tensor(
        torch.linalg.solve_triangular(uppers, identity, upper=True, unitriangular=True)
    )


def _anti_diagonal(tiles: Tensor, first: int, last: int, number: int) -> Tensor:
    """Returns a view of the tiles `[i, :, number - i]`, for `i` from `first` to `last`."""
    band, row, tile, column = tiles.stride()
    start = tiles[first, :, number - first]
    return start.as_strided((last - first + 1, *start.shape), (band - tile, row, column))


def _round_tiles(tiles: _Tiles, grid: Grid, top: int) -> tuple[Tensor, Tensor, Tensor]:
    """GPTQ's loop over columns, on several grids at once.

    Returns the codes, their errors and the values that were rounded: [grids, tiles, height, width].
    """
    width, count = tiles.weights.shape[2], len(grid.step)
    parts = tiles.weights[None], (tiles.weights + tiles.shift)[None], grid.step, grid.low
    weights, wanted, steps, lows, highs = (  # each [width, grids, tiles, height]
        one.movedim(-1, 0).contiguous().expand(width, count, -1, -1)
        for one in (*parts, grid.low + top)
    )
    wanted, shares = wanted.contiguous(), tiles.across.permute(1, 2, 0).contiguous()
    codes, errors = torch.empty_like(wanted), torch.empty_like(wanted)
    shares = shares[:, :, None, :, None]
    columns = zip(wanted, weights, steps, lows, highs, codes, errors, shares, strict=True)
    for after, (value, weight, step, low, high, code, error, share) in enumerate(columns, 1):
        torch.div(value, step, out=code).round_().clamp_(low, high)
        torch.addcmul(weight, code, step, value=-1, out=error)
        wanted[after:].addcmul_(share[after:], error)
    return codes.movedim(0, -1), errors.movedim(0, -1), wanted.movedim(0, -1)
