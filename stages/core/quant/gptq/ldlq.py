"""Rounds weight matrices so that later roundings make up for earlier ones.

With E the error, H the second moment of the layer's inputs and G that of the gradients at its
outputs, the loss is `trace(Eᵀ G E H)`. GPTQ (Frantar et al., arXiv 2210.17323) takes G to be the
identity and passes errors along rows. With G they pass down columns too (Tseng et al.,
arXiv 2505.22988). Both are written in their LDL form (Chee et al., arXiv 2307.13304), which needs
no inverse.

A matrix is cut into tiles. A tile waits for those above it and to its left, so an anti-diagonal is
rounded at once, for all layers that share an input. Nothing here waits for the device.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from stages.core.quant.gptq.hessian import LDL
from stages.core.quant.grid import Grid, Levels, P

# Rows in one band of tiles do not make up for each other. That loses about 1/_BANDS of the gain
# from G, and saves most of the steps.
_BANDS = 16
_TILE_WIDTH = {"cpu": 32, "cuda": 64}
_WIDEST_GROUP_TILE = 128
_FINALISTS = 4  # the levels of a group that are tried with feedback

_View = Callable[[Tensor], Tensor]  # takes the present anti-diagonal out of any tiled tensor


class _Tiles(NamedTuple):
    """The tiles of one anti-diagonal."""

    weights: Tensor  # [tiles, height, width]
    shift: Tensor  # what makes up for the errors of earlier tiles
    across: Tensor  # each one's own part of the inputs' factor, [tiles, width, width]
    inverse: Tensor  # of that


_Rounder = Callable[[_View, _Tiles], tuple[Tensor, Tensor]]  # gives them rounded, and the errors


def group_to_keep(grid: Grid[Any]) -> int:
    """Returns how many neighbouring inputs `hessian.ldl` should keep together for this grid."""
    return grid.group_size if grid.group_size <= _WIDEST_GROUP_TILE else 1


def round_layers(
    weights: Sequence[Tensor], grid: Grid[P], inputs: LDL, outputs: Sequence[LDL] = ()
) -> list[P]:
    """Rounds layers that read the same input.

    Without `outputs`, rows do not make up for each other. If `inputs` keeps each group together,
    its levels are chosen in its turn, for the values that the earlier errors have left it with.
    """
    size, bands = grid.group_size, _Bands([len(weight) for weight in weights], outputs)
    whole = torch.cat(list(weights))
    groups, costs = whole.view(len(whole), -1, size), inputs.pivots.view(-1, size)
    shared = grid.shared(groups, costs)
    if inputs.group == size:
        rounded, levels = _fit_in_turn(whole, grid, shared, inputs, bands)
    else:
        levels = [part[0] for part in grid.fit(groups, costs, shared, 1)]
        rounded = _round_on_levels(whole, grid, levels, inputs, bands)
    layers = (part.split(bands.rows) for part in (rounded.view_as(groups), *levels))
    return [grid.pack(layer[0], layer[1:]) for layer in zip(*layers, strict=True)]


class _Bands:
    """Deals the rows of stacked layers into bands, so that each has its share of each layer."""

    def __init__(self, rows: list[int], outputs: Sequence[LDL]) -> None:
        self.rows, self.count = rows, _BANDS if outputs else 1
        self.heights = [-(-count // self.count) for count in rows]
        self.height = sum(self.heights)
        self.downs = [self._between(*pair) for pair in zip(outputs, self.heights, strict=False)]
        self._places: Tensor | slice = slice(None)  # of each row, among those of all bands
        if outputs:
            slots = torch.arange(self.count * self.height, device=outputs[0].order.device)
            own = slots.view(self.count, -1).split(self.heights, 1)
            pairs = zip(own, outputs, strict=True)
            self._places = torch.cat([part.flatten()[ldl.order.argsort()] for part, ldl in pairs])

    def tiled(self, matrix: Tensor, columns: Tensor, width: int, padding: float = 0) -> Tensor:
        """Returns [bands, height, tiles in a band, width], with these columns in this order."""
        wide = -(-len(columns) // width)
        tiles = matrix.new_full((self.count * self.height, wide * width), padding)
        tiles[self._places, : len(columns)] = matrix.gather(1, columns.expand(len(matrix), -1))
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


def _round_on_levels(
    weight: Tensor, grid: Grid[Any], levels: Levels, inputs: LDL, bands: _Bands
) -> Tensor:
    """Returns the rounded weight."""
    width = _TILE_WIDTH[weight.device.type]
    whole_rows = grid.group_size == weight.shape[1]
    # A tile's columns lie in any groups, so each needs its own levels unless a row is one group.
    groups = (inputs.order // grid.group_size)[:: width if whole_rows else 1]
    tiled = [bands.tiled(part[..., 0], groups, 1 if whole_rows else width, 1) for part in levels]

    def on_levels(of: _View, tiles: _Tiles) -> tuple[Tensor, Tensor]:
        rounded, error, _ = _round_tiles(tiles, grid, [of(part)[None] for part in tiled])
        return rounded[0], error[0]

    return _round_matrix(weight, on_levels, width, inputs, bands)


def _fit_in_turn(
    weight: Tensor, grid: Grid[Any], shared: Levels, inputs: LDL, bands: _Bands
) -> tuple[Tensor, Levels]:
    """Returns the rounded weight and its levels. Each tile is one group wide.

    The finalists suit where the values would end if they needed no rounding. Feedback within a tile
    moves the values further, so each is then tried in earnest.
    """
    size = grid.group_size
    order = inputs.order[::size] // size
    costs = inputs.pivots[inputs.order].view(-1, size).repeat(bands.count, 1, 1, 1)
    tiled = [bands.tiled(part[..., 0], order, 1, padding=1) for part in shared]
    chosen: dict[int, Tensor] = defaultdict(
        partial(weight.new_empty, bands.count, bands.height, len(order), 1)
    )

    def on_best_levels(of: _View, tiles: _Tiles) -> tuple[Tensor, Tensor]:
        targets = tiles.weights.baddbmm(tiles.shift, tiles.inverse).transpose(0, 1).contiguous()
        fixed = [of(part).transpose(0, 1) for part in tiled]
        found = grid.fit(targets, (cost := of(costs))[:, 0], fixed, _FINALISTS)
        finalists = [part.transpose(1, 2) for part in found]
        rounded, error, moved = _round_tiles(tiles, grid, finalists)
        best = moved.sub_(rounded).square_().mul_(cost).sum(-1, keepdim=True).min(0, True).indices
        for number, part in enumerate(finalists):
            of(chosen[number]).copy_(part.take_along_dim(best, 0)[0])
        return rounded.take_along_dim(best, 0)[0], error.take_along_dim(best, 0)[0]

    rounded = _round_matrix(weight, on_best_levels, size, inputs, bands)
    return rounded, [bands.restored(part)[:, order.argsort()] for part in chosen.values()]


@torch.inference_mode()  # It makes each of the many small operations cheaper.
def _round_matrix(
    weight: Tensor, rounder: _Rounder, width: int, inputs: LDL, bands: _Bands
) -> Tensor:
    """Returns the rounded weight. The errors of the tiles' padding pass to no other element."""
    tiles = bands.tiled(weight, inputs.order, width)  # Each is rounded in place.
    tall, _, wide, _ = tiles.shape
    beside = wide * width - weight.shape[1]
    across = pad(inputs.upper.T, (0, beside, 0, beside)).reshape(wide, width, -1)
    own = across.view(wide, width, wide, width).diagonal(0, 0, 2).permute(2, 1, 0)
    # Tile columns are listed from the right, which makes those of an anti-diagonal one slice.
    across, own = across.flip(0), own.flip(0)
    inverse = _inverse(own)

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
        present = _Tiles(of(tiles).contiguous(), shift, own[strips], inverse[strips])
        rounded, error = rounder(of, present)
        of(tiles).copy_(rounded)
        of(errors).copy_(error)
        if passed:
            parts = left.baddbmm_(of(errors), own[strips]).split(bands.heights, 1)
            for done, part in zip(passed, parts, strict=True):
                done[strips, :, rows].diagonal(0, 0, 2).copy_(part.permute(2, 1, 0))
    return bands.restored(tiles).flatten(1).gather(1, inputs.order.argsort().expand_as(weight))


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


def _round_tiles(tiles: _Tiles, grid: Grid[Any], levels: Levels) -> tuple[Tensor, Tensor, Tensor]:
    """GPTQ's loop over columns, on several sets of `levels`: [sets, tiles, height, width or 1].

    Returns the rounded values, their errors and what was rounded: [sets, tiles, height, width].
    """
    weights, wanted = (  # each [width, sets, tiles, height]
        part.movedim(-1, 0).contiguous()[:, None].expand(-1, len(levels[0]), -1, -1)
        for part in (tiles.weights, tiles.weights + tiles.shift)
    )
    by_column = zip(*(part.movedim(-1, 0).contiguous() for part in levels), strict=True)
    rounders = [grid.rounder(own) for own in by_column]
    wanted, shares = wanted.contiguous(), tiles.across.permute(1, 2, 0).contiguous()
    rounded, errors = [], torch.empty_like(wanted)
    columns = zip(wanted, weights, errors, shares[:, :, None, :, None], cycle(rounders))
    for after, (value, weight, error, share, nearest) in enumerate(columns, 1):
        rounded.append(nearest(value))
        wanted[after:].addcmul_(share[after:], torch.sub(weight, rounded[-1], out=error))
    return torch.stack(rounded).movedim(0, -1), errors.movedim(0, -1), wanted.movedim(0, -1)
