"""Chooses each tensor's grid: the mix with the least predicted KL that a file's size allows."""

import math
from collections import defaultdict
from itertools import chain
from typing import NamedTuple

from transformers import PreTrainedModel

from stages.core.errors import UserError
from stages.core.formats.gguf import architecture, file, stock_types, tensors
from stages.core.formats.gguf.grids import GRIDS, BlockGrid
from stages.core.formats.gguf.settings import Type
from stages.core.formats.gguf.tensors import Entry
from stages.core.quant.inventory import Inventory
from stages.core.quant.knapsack import Knapsack

# How long llama.cpp takes for a weight of each type, by `llama-bench` on conda-forge's build for
# any x86 CPU. Builds that use AVX2 or a GPU were not measured.
_TIMES = {
    **{"Q2_K": 20, "Q3_K": 20, "IQ4_XS": 24, "IQ4_NL": 18, "Q4_0": 26, "Q4_K": 17, "Q4_1": 26},
    **{"Q5_0": 40, "Q5_K": 30, "Q5_1": 39, "Q6_K": 24, "Q8_0": 11},
}
_SLOWDOWN = 1.08  # beside llama.cpp's own file of the same name, at most
_PRICES = 1e-3, 1e3  # between which that of time is sought, in units of the KL without one
_HALVINGS = 10


class _Option(NamedTuple):
    grid: BlockGrid
    size: int
    kl: float
    time: float


def choose(
    model: PreTrainedModel,
    inventory: Inventory,
    header: file.Header,
    kind: Type,
    limit_mb: float | None = None,
) -> dict[str, BlockGrid]:
    """Returns each weight's grid, or refuses a size that is too small. It needs only shapes.

    A name, unless it is limited further, also keeps the speed of llama.cpp's own file.
    """
    if kind == "F16":
        return {}
    entries, config, fixed = tensors.of(model), model.config.get_text_config(), 0
    units: dict[str, dict[str, Entry]] = defaultdict(dict)  # Each gets one grid.
    for name, entry in entries.items():
        if (matrix := inventory.get(entry.sources[0])) and file.is_matrix(name, entry):
            units[matrix.stack][name] = entry
        else:
            own = file.float_type(name, entry, model.get_parameter(entry.sources[0]))
            fixed += file.tensor_bytes(entry.shape, own)
    used = _multiplied(entries, getattr(config, "num_experts_per_tok", None) or 1)
    options = [_options(unit, inventory, used) for unit in units.values()]
    least = fixed + sum(min(option.size for option in unit) for unit in options)

    room, time = math.inf, math.inf
    if isinstance(kind, str):
        stock = stock_types.of(entries, config, kind)
        # Small tensors that stay in float here may leave the smallest names no room.
        room = max(least, sum(file.tensor_bytes(entries[n].shape, own) for n, own in stock.items()))
        time = _SLOWDOWN * sum(used[name] * _TIMES[stock[name]] for name in chain(*units.values()))
    if megabytes := (limit_mb if isinstance(kind, str) else kind):
        others = file.header_bytes(model, header)
        if (asked := round(megabytes * 1e6) - others) < least:
            raise UserError(
                f"{'compress.size_mb' if isinstance(kind, str) else 'gguf.types'} asks for a GGUF "
                f"of {megabytes:g} MB, but this model takes at least "
                f"{math.ceil((least + others) / 1e3) / 1e3:.10g} MB there. Raise it to that."
            )
        room, time = (asked, math.inf) if asked < room else (room, time)
    chosen = zip(units.values(), _best(options, int(room) - fixed, time), strict=True)
    return {n: pick.grid for unit, pick in chosen for entry in unit.values() for n in entry.sources}


def _best(options: list[list[_Option]], room: int, time: float) -> list[_Option]:
    """Solves the knapsack, with the lowest price on time at which the result is fast enough."""

    def priced(price: float) -> list[_Option]:
        units = [[(o.size, o.kl + price * o.time) for o in unit] for unit in options]
        picks = Knapsack(units).best(room, room)
        return [unit[pick] for unit, pick in zip(options, picks, strict=True)]

    if sum(unit[-1].size for unit in options) <= room:
        return [unit[-1] for unit in options]
    best = priced(0)
    if sum(pick.time for pick in best) <= time or not (kl := sum(pick.kl for pick in best)):
        return best
    low, high = (kl / time * price for price in _PRICES)
    best = priced(high)
    for _ in range(_HALVINGS):
        tried = priced(price := math.sqrt(low * high))
        if sum(pick.time for pick in tried) <= time:
            best, high = tried, price
        else:
            low = price
    return best


def _multiplied(entries: dict[str, Entry], experts: int) -> dict[str, int]:
    """Returns how many of each entry's weights one token is multiplied by."""
    found = {n: math.prod(e.shape[-2:]) * min(experts, len(e.sources)) for n, e in entries.items()}
    return found | ({"token_embd.weight": 0} if "output.weight" in entries else {})


def _options(unit: dict[str, Entry], inventory: Inventory, used: dict[str, int]) -> list[_Option]:
    """Returns one for each grid that fits, the finest last."""
    sources = list(dict.fromkeys(source for entry in unit.values() for source in entry.sources))
    found = [
        _Option(
            grid,
            sum(file.tensor_bytes(entry.shape, grid.name) for entry in unit.values()),
            sum(inventory[name].predicted_kl(grid, gptq=True) for name in sources),
            sum(used[name] for name in unit) * _TIMES[grid.name],
        )
        for grid in GRIDS.values()
        if not any(entry.run % grid.block for entry in unit.values())
    ]
    if not found:
        raise UserError(
            f"GGUF holds blocks of 32 weights, which do not divide the rows of {sources[0]}. "
            f"{architecture.WITHOUT}"
        )
    return found
