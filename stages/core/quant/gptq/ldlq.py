"""Rounds weight matrices so that later roundings make up for earlier ones.

With E the error, H the second moment of the layer's inputs and G that of the gradients at its
outputs, the loss is `trace(Eᵀ G E H)`. GPTQ (Frantar et al., arXiv 2210.17323) takes G to be the
identity and passes errors along rows. With G they pass down columns too (Tseng et al.,
arXiv 2505.22988). Both are written in their LDL form (Chee et al., arXiv 2307.13304), which needs
no inverse.

A matrix is cut into tiles. A tile waits for those above it and to its left, so an anti-diagonal is
rounded at once, for all layers that share an input. Every tensor may have a first axis of experts,
which are then rounded at once too. Nothing in that loop waits for the device.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from stages.core.quant.gptq import decimation, hessian
from stages.core.quant.gptq.hessian import LDL
from stages.core.quant.grid import Grid, Levels, P, UnevenGrid

# Rows in one band of tiles do not make up for each other. That loses about 1/_BANDS of the gain
# from G, and saves most of the steps.
_BANDS = 16
# Nor do a few columns in a row, in a layer that is wide enough for that to lose next to nothing.
_LEAST_RUNS, _LONGEST_RUN = 512, 16
_MOST_RUN_LOSS = 0.01  # Neighbours within an attention head are alike, and need shorter runs.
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
    metrics: Tensor  # of the runs of columns that are rounded at once, [tiles, width, run]


_Rounder = Callable[[_View, _Tiles], tuple[Tensor, Tensor]]  # gives them rounded, and the errors


def group_to_keep(grid: Grid[Any]) -> int:
    """Returns how many neighbouring inputs `hessian.ldl` should keep together for this grid."""
    is_fitted_in_turn = grid.group_size <= _WIDEST_GROUP_TILE and not isinstance(grid, UnevenGrid)
    return grid.group_size if is_fitted_in_turn else 1


def round_layers(
    weights: Sequence[Tensor], grid: Grid[P], inputs: LDL, outputs: Sequence[LDL] = ()
) -> list[P]:
    """Rounds layers that read the same input.

    Without `outputs`, rows do not make up for each other. If `inputs` keeps each group together,
    its levels are chosen in its turn, for the values that the earlier errors have left it with.
    """
    size, bands = grid.group_size, _Bands([weight.shape[-2] for weight in weights], outputs)
    whole = torch.cat(list(weights), -2)
    run = grid.vector if grid.vector > 1 else _run_length(inputs)
    singly, inputs, metrics = inputs, inputs.in_runs(run), _metrics(inputs, run)
    groups = whole.unflatten(-1, (-1, size))
    # To a grid, the experts' groups are all of one row.
    abreast, costs = groups.movedim(-3, 0).flatten(1, -2), inputs.pivots.reshape(-1, size)

    def apart(part: Tensor) -> Tensor:
        return torch.unflatten(part, 1, (*whole.shape[:-2], -1)).movedim(0, -3)

    shared = grid.shared(abreast, costs)
    if inputs.group == size:
        rounded, levels = _fit_in_turn(
            whole, grid, list(map(apart, shared)), inputs, metrics, bands
        )
    else:
        levels = [apart(part[0]) for part in grid.fit(abreast, costs, shared, 1)]
        if isinstance(grid, UnevenGrid):
            decimation.settle(whole.split(bands.rows, -2), grid, levels, singly, outputs)
        rounded = _round_on_levels(whole, grid, levels, inputs, metrics, bands)
    layers = (part.split(bands.rows, -3) for part in (rounded.view_as(groups), *levels))
    return [grid.pack(layer[0], layer[1:]) for layer in zip(*layers, strict=True)]


def _run_length(inputs: LDL) -> int:
    """Returns how many columns are rounded at once. It divides the width of any tile."""
    columns, group = inputs.order.shape[-1], inputs.group
    longest = min(_LONGEST_RUN, 1 << max(1, columns // _LEAST_RUNS).bit_length() - 1)
    run = math.gcd(longest, columns, group if group > 1 else longest)
    most = (1 + _MOST_RUN_LOSS) * inputs.pivots.sum()
    # An expert's runs may not depend on which others are rounded with it.
    while run > 1 and inputs.order.ndim == 1 and inputs.pivots_in_runs(run).sum() > most:
        run //= 2
    return run


def _metrics(inputs: LDL, run: int) -> Tensor:
    """Returns each run's own block of the moment, once the later runs make up for its error.

    The blocks lie one below the other: [columns, run].
    """
    within = _diagonal_blocks(inputs.upper.mT.unflatten(-2, (-1, run)))
    pivots = inputs.pivots.take_along_dim(inputs.order, -1).unflatten(-1, (-1, 1, run))
    return torch.flatten((within * pivots) @ within.mT, -3, -2)


class _Bands:
    """Deals the rows of stacked layers into bands, so that each has its share of each layer."""

    def __init__(self, rows: list[int], outputs: Sequence[LDL]) -> None:
        self.rows, self.count = rows, _BANDS if outputs else 1
        self.heights = [-(-count // self.count) for count in rows]
        self.height = sum(self.heights)
        self.downs = [self._between(*pair) for pair in zip(outputs, self.heights, strict=False)]
        self._places: Tensor | None = None  # of each row, among those of all bands
        if outputs:
            slots = torch.arange(self.count * self.height, device=outputs[0].order.device)
            pairs = zip(slots.view(self.count, -1).split(self.heights, 1), outputs, strict=True)
            places = [part.flatten()[ldl.order.argsort()] for part, ldl in pairs]
            self._places = torch.cat(places, -1)[..., None]

    def tiled(self, matrix: Tensor, columns: Tensor, width: int, padding: float = 0) -> Tensor:
        """Returns [bands, height, tiles in a band, width], with these columns in this order."""
        chosen = matrix.gather(-1, columns[..., None, :].expand(*matrix.shape[:-1], -1))
        tiles = pad(chosen, (0, -columns.shape[-1] % width), value=padding)
        if self._places is not None:
            shape = *matrix.shape[:-2], self.count * self.height, tiles.shape[-1]
            tiles = tiles.new_full(shape, padding).scatter_(
                -2, self._places.expand_as(tiles), tiles
            )
        return tiles.view(*matrix.shape[:-2], self.count, self.height, -1, width)

    def restored(self, tiles: Tensor, columns: Tensor) -> Tensor:
        """Undoes `tiled`."""
        rows = tiles.flatten(-2).flatten(-3, -2)
        if self._places is not None:
            rows = rows.gather(-2, self._places.expand(*rows.shape[:-2], -1, rows.shape[-1]))
        return rows.gather(-1, columns.argsort()[..., None, :].expand(*rows.shape[:-1], -1))

    def _between(self, outputs: LDL, height: int) -> Tensor:
        """The block form of the rows' factor, [bands, height, rows]: a band's own part is 1."""
        bands, within = _strips(outputs.upper, height, self.count)
        return hessian.inverse(within).mT @ bands


def _strips(upper: Tensor, size: int, count: int) -> tuple[Tensor, Tensor]:
    """Returns the factor's columns in strips, [count, size, all], and each one's diagonal block."""
    lacking = count * size - upper.shape[-1]
    strips = pad(upper.mT, (0, lacking, 0, lacking)).contiguous().unflatten(-2, (count, size))
    return strips, _diagonal_blocks(strips)


def _diagonal_blocks(strips: Tensor) -> Tensor:
    return torch.unflatten(strips, -1, strips.shape[-3:-1]).diagonal(0, -4, -2).movedim(-1, -3).mT


def _round_on_levels(
    weight: Tensor, grid: Grid[Any], levels: Levels, inputs: LDL, metrics: Tensor, bands: _Bands
) -> Tensor:
    """Returns the rounded weight."""
    width = _TILE_WIDTH[weight.device.type]
    whole_rows = grid.group_size == weight.shape[-1]
    # A tile's columns lie in any groups, so each needs its own levels unless a row is one group.
    groups = (inputs.order // grid.group_size)[..., :: width if whole_rows else 1]
    tiled = [bands.tiled(part[..., 0], groups, 1 if whole_rows else width, 1) for part in levels]

    def on_levels(of: _View, tiles: _Tiles) -> tuple[Tensor, Tensor]:
        rounded, error, _ = _round_tiles(tiles, grid, [_flat(of(part))[None] for part in tiled])
        return rounded[0], error[0]

    return _round_matrix(weight, on_levels, width, inputs, metrics, bands)


def _fit_in_turn(
    weight: Tensor, grid: Grid[Any], shared: Levels, inputs: LDL, metrics: Tensor, bands: _Bands
) -> tuple[Tensor, Levels]:
    """Returns the rounded weight and its levels. Each tile is one group wide.

    The finalists suit where the values would end if they needed no rounding. Feedback within a tile
    moves the values further, so each is then tried in earnest.
    """
    size, experts = grid.group_size, weight.shape[:-2]
    order = inputs.order[..., ::size] // size
    costs = inputs.pivots.take_along_dim(inputs.order, -1).view(*experts, 1, 1, -1, size)
    costs = costs.repeat_interleave(bands.count, -4)
    tiled = [bands.tiled(part[..., 0], order, 1, padding=1) for part in shared]
    chosen: dict[int, Tensor] = defaultdict(
        partial(weight.new_empty, *experts, bands.count, bands.height, order.shape[-1], 1)
    )

    def on_best_levels(of: _View, tiles: _Tiles) -> tuple[Tensor, Tensor]:
        targets = tiles.weights.baddbmm(tiles.shift, tiles.inverse).transpose(0, 1).contiguous()
        fixed, cost = [_flat(of(part)).transpose(0, 1) for part in tiled], _flat(of(costs))
        finalists = [
            part.transpose(1, 2) for part in grid.fit(targets, cost[:, 0], fixed, _FINALISTS)
        ]
        rounded, error, moved = _round_tiles(tiles, grid, finalists)
        missed = moved.sub_(rounded)
        if grid.vector > 1:
            runs = missed.permute(1, 3, 0, 2).unflatten(1, (-1, grid.vector)).flatten(-2)
            losses = (tiles.metrics.unflatten(1, (-1, grid.vector)) @ runs).mul_(runs).sum((1, 2))
            losses = losses.view(len(losses), len(missed), -1, 1).transpose(0, 1)
        else:
            losses = missed.square_().mul_(cost).sum(-1, keepdim=True)
        best = losses.min(0, True).indices
        for number, part in enumerate(finalists):
            (place := of(chosen[number])).copy_(part.gather(0, best).view(place.shape))
        best = best.expand(-1, -1, -1, size)
        return rounded.gather(0, best)[0], error.gather(0, best)[0]

    rounded = _round_matrix(weight, on_best_levels, size, inputs, metrics, bands)
    return rounded, [bands.restored(part, order)[..., None] for part in chosen.values()]


@torch.inference_mode()  # It makes each of the many small operations cheaper.
def _round_matrix(
    weight: Tensor, rounder: _Rounder, width: int, inputs: LDL, metrics: Tensor, bands: _Bands
) -> Tensor:
    """Returns the rounded weight. The errors of the tiles' padding pass to no other element."""
    tiles = bands.tiled(weight, inputs.order, width)  # Each is rounded in place.
    *experts, tall, _, wide, _ = tiles.shape
    # Tile columns are listed from the right, which makes those of an anti-diagonal one slice.
    across, within = (part.flip(-3) for part in _strips(inputs.upper, width, wide))
    inverse = hessian.inverse(within)
    metrics = pad(metrics, (0, 0, 0, -metrics.shape[-2] % width)).unflatten(-2, (wide, -1)).flip(-3)

    errors = torch.zeros_like(tiles)
    # For each layer, (errors · across)ᵀ of its finished tiles.
    passed = [
        tiles.new_zeros(*experts, wide, width, tall, height)
        for height in bands.heights
        if bands.downs
    ]
    for diagonal in range(tall + wide - 1):
        first, last = max(0, diagonal - wide + 1), min(tall - 1, diagonal)
        rows = slice(first, last + 1)
        strips = slice(wide - 1 - diagonal + first, wide - diagonal + last)
        of = partial(_anti_diagonal, first=first, last=last, number=diagonal)
        before = (diagonal - first) * width
        shift = left = (
            errors.flatten(-2)[..., rows, :, :before] @ across[..., strips, :, :before].mT
        )
        if passed:
            above = [
                down[..., rows, :, : last * height] @ done[..., strips, :, :last, :].flatten(-2).mT
                for down, done, height in zip(bands.downs, passed, bands.heights, strict=True)
            ]
            shift = left + torch.cat(above, -2)
        place, factor = of(tiles), _flat(within[..., strips, :, :])
        undone, metric = (_flat(part[..., strips, :, :]) for part in (inverse, metrics))
        rounded, error = rounder(of, _Tiles(_flat(place), _flat(shift), factor, undone, metric))
        place.copy_(rounded.reshape(place.shape))
        of(errors).copy_(error.reshape(place.shape))
        if passed:
            parts = _flat(left).baddbmm(error, factor).view(place.shape).split(bands.heights, -2)
            for done, part in zip(passed, parts, strict=True):
                done[..., strips, :, rows, :].diagonal(0, -4, -2).copy_(part.transpose(-3, -1))
    return bands.restored(tiles, inputs.order)


def _flat(tiles: Tensor) -> Tensor:
    """Returns all experts' tiles along one axis."""
    return tiles.flatten(0, -3)


def _anti_diagonal(tiles: Tensor, first: int, last: int, number: int) -> Tensor:
    """Returns a view of the tiles `[i, :, number - i]`, for `i` from `first` to `last`."""
    *experts, band, row, tile, column = tiles.stride()
    start = tiles[..., first, :, number - first, :]
    shape = *start.shape[:-2], last - first + 1, *start.shape[-2:]
    return start.as_strided(shape, (*experts, band - tile, row, column))


def _round_tiles(tiles: _Tiles, grid: Grid[Any], levels: Levels) -> tuple[Tensor, Tensor, Tensor]:
    """GPTQ's loop over columns, on several sets of `levels`: [sets, tiles, height, width or 1].

    Returns the rounded values, their errors and what was rounded: [sets, tiles, height, width].
    """
    run, sets = tiles.metrics.shape[-1], len(levels[0])
    weights, wanted = (  # each [tiles, width, sets, height]
        part.mT.contiguous()[:, :, None].expand(-1, -1, sets, -1)
        for part in (tiles.weights, tiles.weights + tiles.shift)
    )
    by_run = zip(
        *(part.permute(1, 3, 0, 2).contiguous().split(run, 1) for part in levels), strict=True
    )
    rounders = [grid.run_rounder(run_levels) for run_levels in by_run]
    wanted, rounded = wanted.contiguous(), []
    errors, later, shares = torch.empty_like(wanted), wanted.flatten(2), tiles.across.mT
    parts = (part.split(run, 1) for part in (wanted, weights, errors, tiles.metrics))
    runs = zip(*parts, shares.split(run, 2), cycle(rounders))
    for number, (values, weight, error, metric, share, nearest) in enumerate(runs, 1):
        rounded.append(nearest(values, metric))
        made, after = torch.sub(weight, rounded[-1], out=error).flatten(2), number * run
        if after < wanted.shape[1]:
            add = Tensor.addcmul_ if run == 1 else Tensor.baddbmm_
            add(later[:, after:], share[:, after:], made)
    back = 2, 0, 3, 1
    return torch.cat(rounded, 1).permute(back), errors.permute(back), wanted.permute(back)
