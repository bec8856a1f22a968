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

_View = Callable[[Tensor], Tensor]  # takes the present anti-diagonal out of any tiled tensor
_Levels = Callable[[_View, Tensor], tuple[Tensor, Tensor]]  # from its values to steps and low codes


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

        def levels(of: _View, values: Tensor) -> tuple[Tensor, Tensor]:
            by_row = values.transpose(0, 1).contiguous()
            found = grids.search(by_row, of(costs)[:, 0], scheme.symmetric, scheme.top)
            of(step).copy_(found.step.transpose(0, 1))
            of(low).copy_(found.low.transpose(0, 1))
            return of(step), of(low)

        codes = _round_matrix(whole, levels, scheme.top, size, inputs, bands)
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
    return _round_matrix(weight, lambda of, _: (of(steps), of(lows)), top, width, inputs, bands)


def _round_matrix(
    weight: Tensor, levels: _Levels, top: int, width: int, inputs: LDL, bands: _Bands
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
        tile = of(tiles).contiguous()
        # The levels are for where the tile's values would end if they needed no rounding.
        step, low = levels(of, tile.baddbmm(shift, settling[strips]))
        code, error = _round_tiles(tile, tile + shift, step, low, top, own[strips])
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


def _round_tiles(
    tiles: Tensor, wanted: Tensor, step: Tensor, low: Tensor, top: int, across: Tensor
) -> tuple[Tensor, Tensor]:
    """GPTQ's loop over columns, for a batch of tiles. Returns their codes and errors."""
    weights, wanted, steps, lows, highs = (  # each [width, tiles, height]
        one.permute(2, 0, 1).contiguous().expand(tiles.shape[2], -1, -1)
        for one in (tiles, wanted, step, low, low + top)
    )
    shares = across.permute(1, 2, 0)[..., None].contiguous()
    codes, errors = torch.empty_like(wanted), torch.empty_like(wanted)
    columns = zip(wanted, weights, steps, lows, highs, codes, errors, shares, strict=True)
    for after, (value, weight, step, low, high, code, error, share) in enumerate(columns, 1):
        torch.div(value, step, out=code).round_().clamp_(low, high)
        torch.addcmul(weight, code, step, value=-1, out=error)
        wanted[after:].addcmul_(share[after:], error)
    return codes.permute(1, 2, 0), errors.permute(1, 2, 0)
