"""Chooses each weight's scheme: one for all alike, or the mix with the least KL in a size."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from stages.core.errors import UserError
from stages.core.pipeline import artifacts
from stages.core.quant.grid import Grid
from stages.core.quant.inventory import MEASURED_GROUPS, Inventory, Matrix
from stages.core.quant.knapsack import Knapsack
from stages.core.quant.settings import Compress
from stages.core.quant.tensor import Scheme

SMALLEST_FALLBACK_GROUP = 16  # for a width that the group size does not divide
SLACK = 0.01  # the share of a budget that may stay unused
_CURVE_POINTS = 100
# The layers that vLLM fuses. Their names serve where no measurement has seen what shares an input.
_FUSED_IN_VLLM = re.compile(r"\b(?:(?P<qkv>[qkv])|(?P<gate_up>gate|up))_proj\.weight$")

Schemes = dict[str, Scheme]


@dataclass(frozen=True)
class Sizes:
    """What an export's size depends on, besides the schemes."""

    other_bytes: int  # of all but the matrices of the inventory
    copies: dict[str, int] = field(default_factory=dict)  # of a matrix that it holds more than once

    def of(self, inventory: Inventory, schemes: Mapping[str, Grid[Any]]) -> int:
        """Returns the bytes of the matrices in `schemes`."""
        return sum(
            self.copies.get(name, 1) * grid.bytes(inventory[name].rows * inventory[name].columns)
            for name, grid in schemes.items()
        )


@dataclass(frozen=True)
class Plan:
    """Each weight's scheme, and what is predicted for them. KL needs a measured inventory."""

    schemes: Schemes
    size_bytes: int
    kl: float | None = None
    curve: list[tuple[int, float]] = field(default_factory=list)  # the least KL at each size


def sizes_after(traced: dict[str, Any], inventory: Inventory) -> Sizes:
    """Returns the sizes for an export of a trace, given its `openvino_trace.count_bytes`."""
    held = {n: entry for n, entry in traced["matrices"].items() if n in inventory}
    replaced = sum(size for size, _ in held.values())
    return Sizes(traced["bytes"] - replaced, {name: copies for name, (_, copies) in held.items()})


def uniform(inventory: Inventory, settings: Compress) -> Schemes:
    """Returns the schemes without a budget."""
    if settings.mode == "none":
        return {}
    kept = _kept_in_8_bits(inventory, settings)
    found = {}
    for name, matrix in inventory.items():
        asked = {"linear": settings.mode != "int8", "tokens": settings.embedding_bits == 4}
        four = asked.get(matrix.role) and name not in kept
        found[name] = four_bits(matrix.columns, settings) if four else _eight_bits(matrix)
    if settings.mode != "int8" and not kept and all(scheme.bits == 8 for scheme in found.values()):
        raise UserError(
            f"compress.group_size {settings.group_size} fits none of this model's layers. "
            "Choose a divisor of its hidden size, or -1 for one group per row."
        )
    return found


def make(inventory: Inventory, settings: Compress, sizes: Sizes) -> Plan:
    """Returns the plan that fills `size_mb`, or without that the uniform one."""
    chosen, gptq = uniform(inventory, settings), settings.init == "gptq"
    if not chosen or all(matrix.kl is None for matrix in inventory.values()):
        return Plan(chosen, sizes.other_bytes + sizes.of(inventory, chosen))

    def kl(schemes: Schemes) -> float:
        return sum(inventory[name].predicted_kl(grid, gptq) for name, grid in schemes.items())

    units = options(inventory, settings)
    sack = Knapsack([[(sizes.of(inventory, pick), kl(pick)) for pick in unit] for unit in units])
    if settings.size_mb is not None:
        require_room(inventory, settings, sizes)
        budget = round(settings.size_mb * 1e6)
        picks = sack.best(budget - sizes.other_bytes, int(SLACK * budget))
        mixed = {
            n: s for unit, pick in zip(units, picks, strict=True) for n, s in unit[pick].items()
        }
        chosen = {name: mixed[name] for name in chosen}
    curve = [(sizes.other_bytes + size, cost) for size, cost in sack.frontier(_CURVE_POINTS)]
    return Plan(chosen, sizes.other_bytes + sizes.of(inventory, chosen), kl(chosen), curve)


def require_room(inventory: Inventory, settings: Compress, sizes: Sizes) -> None:
    """Refuses a budget below the smallest possible size, and names that size."""
    units = options(inventory, settings)
    least = sizes.other_bytes + sum(min(sizes.of(inventory, s) for s in unit) for unit in units)
    if settings.size_mb is not None and round(settings.size_mb * 1e6) < least:
        more = ", or empty compress.keep_8bit" * bool(settings.keep_8bit)
        more += ", or set compress.embedding_bits to auto" * (settings.embedding_bits == 8)
        raise UserError(
            f"compress.size_mb is {settings.size_mb:g}, but this model takes at least "
            f"{math.ceil(least / 1e3) / 1e3:.10g} MB. Raise it to that{more}."
        )


def options(inventory: Inventory, settings: Compress) -> list[list[Schemes]]:
    """Returns the choices for each set of weights that must have one scheme."""
    kept, fixed = _kept_in_8_bits(inventory, settings), uniform(inventory, settings)
    units = defaultdict(list)
    for name, matrix in inventory.items():
        units[_unit(matrix, settings)].append(name)

    found = []
    for names in units.values():
        first = inventory[names[0]]
        groups = {size if size > 0 else first.columns for size in MEASURED_GROUPS}
        symmetric = settings.mode == "int4_sym"
        sizes = [size for size in sorted(groups) if size % 32 == 0 and first.columns % size == 0]
        choices = [Scheme(4, size, symmetric) for size in sizes]
        choices += [fixed[names[0]], _eight_bits(first)]
        if first.role == "tokens" and settings.embedding_bits != "auto":
            choices = [scheme for scheme in choices if scheme.bits == fixed[names[0]].bits]
        if kept.intersection(names):
            found.append([dict.fromkeys(names, _eight_bits(first))])
        elif first.role == "table":
            found.append([{names[0]: fixed[names[0]]}])
        else:
            found.append([dict.fromkeys(names, scheme) for scheme in dict.fromkeys(choices)])
    return found


def write(schemes_file: Path, plan: Plan) -> None:
    """Stores the schemes, and beside them a manifest with the predictions.

    They are apart so that a stage can depend on the schemes alone.
    """
    fields = asdict(plan)
    artifacts.clear(schemes_file.parent)
    artifacts.write_record(schemes_file, schemes=fields.pop("schemes"))
    artifacts.write_manifest(schemes_file.parent, **fields)


def read_schemes(file: Path) -> Schemes:
    """Returns the schemes in a plan's file, or in the manifest of a quantized model."""
    stored = artifacts.read_record(file)["schemes"]
    return {name: Scheme(**fields) for name, fields in stored.items()}


def _unit(matrix: Matrix, settings: Compress) -> str:
    """Returns a name that it shares with all weights that must have its scheme."""
    if not settings.fused_alike:
        return matrix.stack
    return matrix.fused or _FUSED_IN_VLLM.sub(lambda found: str(found.lastgroup), matrix.stack)


def _kept_in_8_bits(inventory: Inventory, settings: Compress) -> set[str]:
    """Returns the weights that `keep_8bit` names, and all that must have their scheme."""
    units = set()
    for pattern in settings.keep_8bit:
        found = {
            _unit(matrix, settings)
            for name, matrix in inventory.items()
            if fnmatchcase(name, pattern) or fnmatchcase(name.removesuffix(".weight"), pattern)
        }
        if not found:
            names = [name for name, matrix in inventory.items() if matrix.role == "linear"]
            raise UserError(
                f"compress.keep_8bit has {pattern!r}, which matches no weight that is quantized. A "
                f"pattern must match a whole name, such as {names[0]}, as "
                f"'*.{names[0].split('.', 3)[-1]}' does. Mend it, or remove it."
            )
        units |= found
    return {name for name, matrix in inventory.items() if _unit(matrix, settings) in units}


def _eight_bits(matrix: Matrix) -> Scheme:
    """It is symmetric, since that is what GGUF, vLLM and an NPU hold."""
    return Scheme(8, matrix.columns, symmetric=True)


def four_bits(width: int, settings: Compress) -> Scheme:
    """Returns the scheme nearest to the settings that a layer of this width can have."""
    return fitting(width, 4, settings.group_size, settings.mode == "int4_sym")


def fitting(width: int, bits: int, group_size: int, symmetric: bool) -> Scheme:
    """Returns that scheme if its groups divide the width, and else the nearest whose groups do."""
    size = width if group_size == -1 else group_size
    if width % size or size % 2:
        size = width & -width  # the largest power of two that divides it
        if size < SMALLEST_FALLBACK_GROUP:
            return Scheme(8, width, symmetric=True)
    return Scheme(bits, size, symmetric)
