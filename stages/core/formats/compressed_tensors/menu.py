"""What a compressed-tensors checkpoint can hold: its families, its schemes and their bytes."""

import copy
from collections.abc import Sequence
from pathlib import Path

from transformers import PreTrainedModel

from stages.core.data.served import Served
from stages.core.errors import UserError
from stages.core.formats.format import Format, Sizes
from stages.core.model import generation_config, loading, structure
from stages.core.pipeline.settings import Params
from stages.core.quant import artifact, footprint, schemes
from stages.core.quant.inventory import Inventory, Matrix
from stages.core.quant.planning import Menu
from stages.core.quant.tensor import Scheme

_SHAPE_BYTES = 16
# A safetensors file opens with its header's length, and the header has metadata and padding.
_OPENING_BYTES = 8 + len('{"__metadata__":{"format":"pt"}}') + 7

grid = artifact.even_grid


def require_family(entry: Format, checkpoint: Path) -> None:
    """Returns if Transformers can load this architecture's codes."""
    if not loading.is_causal(config := loading.load_config(checkpoint)):
        return
    traits = structure.unusual_traits(loading.skeleton(config))
    if traits := traits + ["has transposed layers"] * loading.has_transposed_layers(config):
        raise UserError(
            f"this {config.model_type} model {traits[0]}, and {entry.name} is written only for "
            f"dense text models. Take {entry.name} out of export.formats."
        )


def require(entry: Format, p: Params, skeleton: PreTrainedModel, served: Served) -> None:
    """Returns if there are codes to write, and they fit any budget."""
    generation_config.require_followed_by_servers(served.generation, entry.name)
    schemes.require_no_input_scales(p.compress, entry.name)
    if p.compress.mode == "none":
        raise UserError(
            "compress.mode is none, so there are no codes: out/float_model is the checkpoint for "
            f"Transformers and vLLM. Take {entry.name} out of export.formats."
        )
    schemes.require_patterns_match(schemes.inventory_of(skeleton), p.compress)
    if p.rotate.method != "none":
        loading.untie(skeleton := copy.deepcopy(skeleton))
    menu(entry, p, skeleton, schemes.inventory_of(skeleton), {})


def menu(
    entry: Format, p: Params, model: PreTrainedModel, inventory: Inventory, sizes: Sizes
) -> Menu:
    """The embeddings and the head stay in float, and layers that vLLM fuses get one scheme."""
    layers = {name: matrix for name, matrix in inventory.items() if matrix.role == "linear"}
    floats = {name: w.shape for name, w in model.named_parameters() if name not in layers}
    last_offset = 2 * model.num_parameters()

    def listed(name: str, shape: Sequence[int]) -> int:
        """Returns the most that a tensor's entry takes in the header."""
        offsets, lengths = f"{last_offset},{last_offset}", ",".join(map(str, shape))
        return len(f',"{name}":{{"dtype":"BF16","shape":[{lengths}],"data_offsets":[{offsets}]}}')

    def size(name: str, matrix: Matrix, scheme: Scheme) -> int:
        """Codes are packed into 32-bit words along a row, and zero points down a column."""
        rows, groups = matrix.rows, matrix.columns // scheme.group_size
        across, down = (-(-count * scheme.bits // 32) for count in (matrix.columns, rows))
        total = 4 * rows * across + listed(f"{name}_packed", (rows, across))
        total += 2 * rows * groups + listed(f"{name}_scale", (rows, groups))
        if not scheme.symmetric:
            total += 4 * down * groups + listed(f"{name}_zero_point", (down, groups))
        return total + _SHAPE_BYTES + listed(f"{name}_shape", (2,))

    other_bytes = _OPENING_BYTES + sum(
        footprint.exported_bytes(shape, None) + listed(name, shape)
        for name, shape in floats.items()
    )
    return schemes.menu(layers, p.compress, size, other_bytes, fused_alike=True)
