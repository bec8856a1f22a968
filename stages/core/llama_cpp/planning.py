"""Chooses each tensor's grid: the mix with the least predicted KL that a file's size allows."""

import math
from collections import defaultdict

from transformers import PreTrainedModel

from stages.core.errors import UserError
from stages.core.llama_cpp import architecture, file, stock_sizes, tensors
from stages.core.llama_cpp.grids import GRIDS, BlockGrid
from stages.core.llama_cpp.settings import Type
from stages.core.quant.inventory import Inventory
from stages.core.quant.knapsack import Knapsack


def choose(
    model: PreTrainedModel,
    inventory: Inventory,
    header: file.Header,
    kind: Type,
    limit_mb: float | None = None,
) -> dict[str, BlockGrid]:
    """Returns each weight's grid, or refuses a size that is too small. It needs only shapes."""
    if kind == "F16":
        return {}
    entries, fixed = tensors.of(model), 0
    units: dict[str, list[tensors.Entry]] = defaultdict(list)  # Each gets one grid.
    for name, entry in entries.items():
        if (matrix := inventory.get(entry.sources[0])) and file.is_matrix(name, entry):
            units[matrix.stack].append(entry)
        else:
            own = file.float_type(name, entry, model.get_parameter(entry.sources[0]))
            fixed += file.tensor_bytes(entry.shape, own)
    options = [_options(unit, inventory) for unit in units.values()]
    least, most = (
        fixed + sum(end(size for size, _ in o.values()) for o in options) for end in (min, max)
    )

    room = most
    if isinstance(kind, str):  # Small tensors that stay in float here may leave it no room.
        room = max(least, stock_sizes.tensor_bytes(entries, model.config.get_text_config(), kind))
    if megabytes := (limit_mb if isinstance(kind, str) else kind):
        others = file.header_bytes(model, header)
        if (room := min(room, round(megabytes * 1e6) - others)) < least:
            raise UserError(
                f"{'compress.size_mb' if isinstance(kind, str) else 'gguf.types'} asks for a GGUF "
                f"of {megabytes:g} MB, but this model takes at least "
                f"{math.ceil((least + others) / 1e3) / 1e3:.10g} MB there. Raise it to that."
            )
    picks = [-1] * len(options)
    if room < most:
        picks = Knapsack([list(unit.values()) for unit in options]).best(room - fixed, room)
    return {
        source: list(unit)[pick]
        for own, unit, pick in zip(units.values(), options, picks, strict=True)
        for entry in own
        for source in entry.sources
    }


def _options(unit: list[tensors.Entry], inventory: Inventory) -> dict[BlockGrid, tuple[int, float]]:
    """Returns the bytes and the KL on each grid that fits, the finest last."""
    sources = dict.fromkeys(source for entry in unit for source in entry.sources)
    found = {
        grid: (
            sum(file.tensor_bytes(entry.shape, grid.name) for entry in unit),
            sum(inventory[name].predicted_kl(grid, gptq=True) for name in sources),
        )
        for grid in GRIDS.values()
        if not any(entry.run % grid.block for entry in unit)
    }
    if not found:
        raise UserError(
            f"GGUF holds blocks of 32 weights, which do not divide the rows of "
            f"{unit[0].sources[0]}. {architecture.WITHOUT}"
        )
    return found
