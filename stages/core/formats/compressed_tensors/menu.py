"""The even schemes that the entry `compressed-tensors` offers for each weight."""

import copy

from transformers import PreTrainedModel

from stages.core.data.served import Served
from stages.core.errors import UserError
from stages.core.formats.compressed_tensors import families, integers
from stages.core.formats.compressed_tensors.sizes import Bytes
from stages.core.formats.format import Format, Sizes
from stages.core.model import generation_config, loading
from stages.core.pipeline.settings import Params
from stages.core.quant import artifact, schemes
from stages.core.quant.inventory import Inventory, Matrix
from stages.core.quant.planning import Menu
from stages.core.quant.tensor import Scheme

grid = artifact.even_grid
require_family = families.require_family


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
    layers = families.layers(model, inventory)
    count = Bytes(model, layers, sizes)

    def size(name: str, matrix: Matrix, scheme: Scheme) -> int:
        return count.layer(name, integers.shapes(matrix.rows, matrix.columns, scheme))

    return schemes.menu(layers, p.compress, size, count.other)
