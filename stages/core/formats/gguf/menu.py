"""The grids that each tensor of a GGUF file may have, and the size and speed that it must keep."""

import math
from typing import Any

from transformers import PreTrainedModel

from stages.core.formats.format import Format, Sizes
from stages.core.formats.gguf.grids import GRIDS, OF_SCHEME
from stages.core.pipeline.settings import Params
from stages.core.quant import planning, schemes
from stages.core.quant.grid import Grid
from stages.core.quant.inventory import Inventory, Matrix
from stages.core.quant.planning import Menu, Option
from stages.core.quant.tensor import Scheme

# How long llama.cpp takes for a weight of each type, by `llama-bench` on conda-forge's build for
# any x86 CPU, and for the first row by its dot products alone, beside those of the K types. Builds
# that use AVX2 or a GPU were not measured.
_TIMES = {
    **{"IQ2_XXS": 25, "IQ2_XS": 24, "IQ2_S": 24, "IQ3_XXS": 24, "IQ3_S": 27},
    **{"Q2_K": 20, "Q3_K": 20, "IQ4_XS": 24, "IQ4_NL": 18, "Q4_0": 26, "Q4_K": 17, "Q4_1": 26},
    **{"Q5_0": 40, "Q5_K": 30, "Q5_1": 39, "Q6_K": 24, "Q8_0": 11},
}
_SLOWDOWN = 1.08  # beside llama.cpp's own file of the same name, at most


def grid(fields: dict[str, Any]) -> Grid[Any]:
    """Returns the grid that a manifest describes."""
    return GRIDS[fields["name"]] if "name" in fields else Scheme(**fields)


def menu(
    entry: Format, p: Params, model: PreTrainedModel, inventory: Inventory, sizes: Sizes
) -> Menu:
    """A type's name, unless a budget is tighter, gives the size and speed of llama.cpp's file."""
    other_bytes = sizes["float_bytes"] + sizes["header_bytes"]
    if entry.follows_compress:
        rounded = {name for unit in sizes["units"] for name in unit["weights"]}
        inventory = {name: matrix for name, matrix in inventory.items() if name in rounded}
        return schemes.menu(inventory, p.compress, _bytes_of_codes, other_bytes + sizes["padding"])
    if entry.variant == "F16":
        return Menu("gptq", other_bytes, [], Option({}, 0))
    units = [
        [
            Option(dict.fromkeys(unit["weights"], GRIDS[kind]), size, unit["used"] * _TIMES[kind])
            for kind, size in unit["bytes"].items()
        ]
        for unit in sizes["units"]
    ]
    room, time = math.inf, math.inf
    if entry.variant:
        # Small tensors that stay in float here may leave the smallest types no room.
        room = max(planning.least_bytes(units), sizes["stock_bytes"] - sizes["float_bytes"])
        time = _SLOWDOWN * sum(used * _TIMES[kind] for kind, used in sizes["stock_used"].items())
    if megabytes := entry.budget_mb(p.compress):
        asker = "compress.size_mb" if entry.takes_budget else f"the size in {entry.name}"
        if (asked := planning.room_within(megabytes, units, other_bytes, asker)) < room:
            room, time = asked, math.inf
    return Menu("gptq", other_bytes, units, room=int(room), slack=int(room), time=time)


def _bytes_of_codes(name: str, matrix: Matrix, scheme: Scheme) -> int:
    return OF_SCHEME[scheme.bits, scheme.symmetric].bytes(matrix.rows * matrix.columns)
