"""What the entries `nvfp4`, `nvfp4a16` and `fp8` offer for each weight, and what they refuse."""

import copy
from collections import defaultdict
from typing import Any

from transformers import PreTrainedModel

from stages.core.data.served import Served
from stages.core.errors import UserError
from stages.core.formats.compressed_tensors import families, minifloats
from stages.core.formats.compressed_tensors.minifloats import FP8, NVFP4, FloatGrid
from stages.core.formats.compressed_tensors.sizes import Bytes, carried
from stages.core.formats.format import Format, Sizes
from stages.core.model import generation_config, loading
from stages.core.pipeline.settings import Params
from stages.core.quant import planning, schemes
from stages.core.quant.inventory import Inventory, Matrix
from stages.core.quant.planning import Menu, Option

_GROUP = 16

grid = minifloats.grid
require_family = families.require_family


def require(entry: Format, p: Params, skeleton: PreTrainedModel, served: Served) -> None:
    """Returns if the model can be written, within any budget."""
    generation_config.require_followed_by_servers(served.generation, entry.name)
    schemes.require_no_input_scales(p.compress, entry.name)
    if entry.takes_budget:
        schemes.require_patterns_match(schemes.inventory_of(skeleton), p.compress)
    if p.rotate.method != "none":
        loading.untie(skeleton := copy.deepcopy(skeleton))
    menu(entry, p, skeleton, schemes.inventory_of(skeleton), carried(served.checkpoint))


def menu(
    entry: Format, p: Params, model: PreTrainedModel, inventory: Inventory, sizes: Sizes
) -> Menu:
    """The embeddings and the head stay in float. A budget buys FP8 for the layers that need it."""
    layers, narrow_inputs = families.layers(model, inventory), entry.activations is not None
    count, init = Bytes(model, layers, sizes), "rtn" if p.compress.init == "rtn" else "gptq"
    stacks = defaultdict(list)
    for name, matrix in layers.items():
        stacks[matrix.stack].append(name)

    def option(names: list[str], bits: int) -> Option:
        grids = {name: _grid(layers[name], bits, narrow_inputs) for name in names}
        return Option(grids, sum(count.layer(n, _shapes(layers[n], grids[n])) for n in names))

    def as_one(options: list[Option]) -> Option:
        grids = {name: grid for option in options for name, grid in option.grids.items()}
        return Option(grids, sum(option.size for option in options))

    if not entry.takes_budget:
        units = [[option(names, 8)] for names in stacks.values()]
        return Menu(init, count.other, units, as_one([unit[0] for unit in units]))

    kept = schemes.kept_in_8_bits(layers, p.compress, fused_alike=False)
    uneven = [name for name, matrix in layers.items() if matrix.columns % _GROUP]
    if len(uneven) == len(layers):
        raise UserError(
            f"{entry.name} needs layers whose width {_GROUP} divides, and this model has none. "
            "Put fp8 in export.formats instead."
        )
    units, only_fp8 = [], kept.union(uneven)
    for stack, names in stacks.items():
        choices = [4, 8] if only_fp8.isdisjoint(names) else [8]
        if stack == families.EXPERTS and not narrow_inputs:
            _require_no_experts_kept(entry, kept.intersection(names))
            choices = [4]
        units.append([option(names, bits) for bits in choices])
    note = f"{_GROUP} does not divide the width of {len(uneven)} matrices, which so get FP8"
    notes = [note] * bool(uneven)
    if (megabytes := p.compress.size_mb) is None:
        return Menu(init, count.other, units, as_one([unit[0] for unit in units]), notes=notes)
    advice = ", or empty compress.keep_8bit" * bool(kept)
    room = planning.room_within(megabytes, units, count.other, "compress.size_mb", advice)
    slack = int(schemes.SLACK * (room + count.other))
    return Menu(init, count.other, units, room=room, slack=slack, notes=notes)


def _grid(matrix: Matrix, bits: int, narrow_inputs: bool) -> FloatGrid:
    return NVFP4(4, _GROUP, narrow_inputs) if bits == 4 else FP8(8, matrix.columns, narrow_inputs)


def _shapes(matrix: Matrix, grid: FloatGrid) -> dict[str, Any]:
    """Returns the shape of each of a layer's tensors, and the most bytes of one of its elements."""
    rows, columns = matrix.rows, matrix.columns
    if isinstance(grid, FP8):
        return {"weight": ((rows, columns), 1), "weight_scale": ((rows, 1), 4)}
    return {
        "weight_packed": ((rows, columns // 2), 1),
        "weight_scale": ((rows, columns // _GROUP), 1),
        "weight_global_scale": ((1,), 4),
        **({"input_global_scale": ((1,), 4)} if grid.rounds_inputs else {}),
    }


def _require_no_experts_kept(entry: Format, kept: set[str]) -> None:
    if kept:
        raise UserError(
            f"compress.keep_8bit names experts, which vLLM runs in FP8 only with rounded inputs, "
            f"and {entry.name} has none. Name only other layers there, or list nvfp4 or fp8."
        )
