"""Finds the matrices to quantize, and the even schemes that `compress.*` allows for each.

It needs only shapes, so the model may be on the meta device.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from fnmatch import fnmatchcase

from torch import nn
from transformers import PreTrainedModel

from stages.core.errors import UserError
from stages.core.model import structure
from stages.core.quant import planning
from stages.core.quant.inventory import MEASURED_GROUPS, Inventory, Matrix
from stages.core.quant.planning import Menu, Option
from stages.core.quant.settings import Compress
from stages.core.quant.tensor import Scheme

SMALLEST_FALLBACK_GROUP = 16  # for a width that the group size does not divide
SLACK = 0.01  # the share of a budget that may stay unused
# The layers that vLLM fuses. Their names serve where no measurement has seen what shares an input.
_FUSED_IN_VLLM = re.compile(r"\b(?:(?P<qkv>[qkv])|(?P<gate_up>gate|up))_proj\.weight$")

Schemes = dict[str, Scheme]
BytesOf = Callable[[str, Matrix, Scheme], int]  # what a format takes for the weight of that name


def inventory_of(model: PreTrainedModel) -> Inventory:
    """Returns the weights of linear layers and embeddings. Routers and gates stay in float."""
    tables = embeddings(model)
    ends = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    linear = {f"{n}.weight" for n, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    linear -= structure.gates(model)
    matrices = {}
    for name, weight in model.named_parameters():
        if name in tables:
            of_tokens = len(weight) in map(len, ends)
            matrices[name] = Matrix(
                len(weight), weight.shape[1], "tokens" if of_tokens else "table", name
            )
        elif name in linear:
            experts = structure.kind_and_number(name)[0].partition("*")[0]
            stack = f"{experts}{weight.shape[1]}" if structure.is_expert(name) else name
            matrices[name] = Matrix(len(weight), weight.shape[1], "linear", stack)
    return matrices


def embeddings(model: PreTrainedModel) -> set[str]:
    """Returns the names of the embeddings' weights and the head's."""
    return {
        f"{name}.weight"
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Embedding) or layer is model.get_output_embeddings()
    }


def assign(model: PreTrainedModel, settings: Compress) -> Schemes:
    """Returns each weight's scheme as it is without a budget, by the weight's name."""
    require_patterns_match(inventory := inventory_of(model), settings)
    return uniform(inventory, settings, settings.fused_alike)


def menu(
    inventory: Inventory,
    settings: Compress,
    bytes_of: BytesOf,
    other_bytes: int,
    fused_alike: bool = False,
) -> Menu:
    """Returns a mix of 4 and 8 bits to choose within `size_mb`, or without that the uniform one."""

    def option(schemes: Schemes) -> Option:
        return Option(schemes, sum(bytes_of(n, inventory[n], s) for n, s in schemes.items()))

    fused_alike = fused_alike or settings.fused_alike
    fixed = uniform(inventory, settings, fused_alike)
    if not fixed:
        return Menu(settings.init, other_bytes, [], option(fixed))
    units = [list(map(option, unit)) for unit in _choices(inventory, settings, fused_alike)]
    if settings.size_mb is None:
        notes = _fallbacks(inventory, fixed, settings)
        return Menu(settings.init, other_bytes, units, option(fixed), notes=notes)
    has_tokens = any(matrix.role == "tokens" for matrix in inventory.values())
    advice = ", or empty compress.keep_8bit" * bool(settings.keep_8bit)
    advice += ", or set compress.embedding_bits to auto" * (
        has_tokens and settings.embedding_bits == 8
    )
    room = planning.room_within(settings.size_mb, units, other_bytes, "compress.size_mb", advice)
    slack = int(SLACK * (room + other_bytes))
    return Menu(settings.init, other_bytes, units, room=room, slack=slack)


def uniform(inventory: Inventory, settings: Compress, fused_alike: bool = False) -> Schemes:
    """Returns the schemes without a budget."""
    if settings.mode == "none":
        return {}
    kept = kept_in_8_bits(inventory, settings, fused_alike)
    asked = {"linear": settings.mode != "int8", "tokens": settings.embedding_bits == 4}
    schemes = {
        name: fitting(matrix.columns, 4, settings.group_size, settings.mode == "int4_sym")
        if asked.get(matrix.role) and name not in kept
        else _eight_bits(matrix)
        for name, matrix in inventory.items()
    }
    if asked["linear"] and not kept and all(scheme.bits == 8 for scheme in schemes.values()):
        raise UserError(
            f"compress.group_size {settings.group_size} fits none of this model's layers. "
            "Choose a divisor of its hidden size, or -1 for one group per row."
        )
    return schemes


def fitting(width: int, bits: int, group_size: int, symmetric: bool) -> Scheme:
    """Returns that scheme if its groups divide the width, and else the nearest whose groups do."""
    size = width if group_size == -1 else group_size
    if width % size or size % 2:
        size = width & -width  # the largest power of two that divides it
        if size < SMALLEST_FALLBACK_GROUP:
            return Scheme(8, width, symmetric=True)
    return Scheme(bits, size, symmetric)


def require_patterns_match(inventory: Inventory, settings: Compress) -> None:
    """Refuses a pattern of `keep_8bit` that names none of the model's matrices."""
    for pattern in settings.keep_8bit if settings.mode != "none" else ():
        if not _matching(inventory, pattern):
            names = [name for name, matrix in inventory.items() if matrix.role == "linear"]
            raise UserError(
                f"compress.keep_8bit has {pattern!r}, which matches no weight that is quantized. A "
                f"pattern must match a whole name, such as {names[0]}, as "
                f"'*.{names[0].split('.', 3)[-1]}' does. Mend it, or remove it."
            )


def require_no_input_scales(settings: Compress, entry: str) -> None:
    """Refuses AWQ for a format whose layers cannot scale their inputs."""
    if settings.init == "awq" and settings.mode != "none":
        raise UserError(
            f"AWQ can leave factors on a layer's inputs, for which {entry} has no place. "
            "Set compress.init to gptq."
        )


def _choices(inventory: Inventory, settings: Compress, fused_alike: bool) -> list[list[Schemes]]:
    """Returns the choices for each set of weights that must have one scheme."""
    kept = kept_in_8_bits(inventory, settings, fused_alike)
    fixed, symmetric = uniform(inventory, settings, fused_alike), settings.mode == "int4_sym"
    sets = defaultdict(list)
    for name, matrix in inventory.items():
        sets[_unit(matrix, fused_alike)].append(name)
    units = []
    for names in sets.values():
        first = inventory[names[0]]
        groups = {size if size > 0 else first.columns for size in MEASURED_GROUPS}
        sizes = [size for size in sorted(groups) if size % 32 == 0 and first.columns % size == 0]
        schemes = [Scheme(4, size, symmetric) for size in sizes]
        schemes += [fixed[names[0]], _eight_bits(first)]
        if kept.intersection(names):
            schemes = [_eight_bits(first)]
        elif first.role == "table":
            schemes = [fixed[names[0]]]
        elif first.role == "tokens" and settings.embedding_bits != "auto":
            schemes = [scheme for scheme in schemes if scheme.bits == fixed[names[0]].bits]
        units.append([dict.fromkeys(names, scheme) for scheme in dict.fromkeys(schemes)])
    return units


def _fallbacks(inventory: Inventory, schemes: Schemes, settings: Compress) -> list[str]:
    """Returns a line on the layers whose width the group size does not divide, if there are any."""
    uneven = [
        name
        for name, matrix in inventory.items()
        if matrix.role == "linear" and matrix.columns % settings.group_size
    ]
    if settings.mode == "int8" or not uneven:
        return []
    return [
        f"compress.group_size {settings.group_size} does not divide the width of {len(uneven)} "
        f"matrices, so {uneven[0]} gets {schemes[uneven[0]].label(inventory[uneven[0]].columns)}"
    ]


def _unit(matrix: Matrix, fused_alike: bool) -> str:
    """Returns a name that it shares with all weights that must have its scheme."""
    if not fused_alike:
        return matrix.stack
    return matrix.fused or _FUSED_IN_VLLM.sub(lambda match: str(match.lastgroup), matrix.stack)


def kept_in_8_bits(inventory: Inventory, settings: Compress, fused_alike: bool) -> set[str]:
    """Returns the weights that `keep_8bit` names, and all that must have their scheme."""
    named = (name for pattern in settings.keep_8bit for name in _matching(inventory, pattern))
    units = {_unit(inventory[name], fused_alike) for name in named}
    return {name for name, matrix in inventory.items() if _unit(matrix, fused_alike) in units}


def _matching(inventory: Inventory, pattern: str) -> list[str]:
    """Returns the weights that the pattern names, by their own name or their layer's."""
    return [
        name
        for name in inventory
        if fnmatchcase(name, pattern) or fnmatchcase(name.removesuffix(".weight"), pattern)
    ]


def _eight_bits(matrix: Matrix) -> Scheme:
    """It is symmetric, since that is what GGUF, vLLM and an NPU hold."""
    return Scheme(8, matrix.columns, symmetric=True)
