"""The even schemes that the entry `compressed-tensors` offers for each weight."""

import copy
from dataclasses import replace
from typing import cast

from transformers import PreTrainedModel

from stages.core.data.served import Served
from stages.core.errors import UserError
from stages.core.formats.compressed_tensors import families, integers
from stages.core.formats.compressed_tensors.sizes import Bytes, carried
from stages.core.formats.format import Format, Sizes
from stages.core.model import generation_config, loading, structure
from stages.core.pipeline.settings import Params
from stages.core.quant import artifact, schemes
from stages.core.quant.inventory import Inventory, Matrix
from stages.core.quant.planning import Menu, Option
from stages.core.quant.tensor import Scheme

_EXPERTS_GROUPS = (128, 64, 32)  # that vLLM's kernels for experts take
_FLOAT_EXPERTS = (
    "Transformers cannot unpack this family's experts, so they stay in float in "
    "compressed-tensors. For vLLM alone, nvfp4a16 and fp8 round them too."
)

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
    menu(entry, p, skeleton, schemes.inventory_of(skeleton), carried(served.checkpoint))
    if _keeps_experts_in_float(skeleton):
        print(_FLOAT_EXPERTS)


def menu(
    entry: Format, p: Params, model: PreTrainedModel, inventory: Inventory, sizes: Sizes
) -> Menu:
    """The embeddings and the head stay in float, and layers that vLLM fuses get one scheme."""
    layers, divisor = families.layers(model, inventory), families.experts_divisor(model)
    notes = [_FLOAT_EXPERTS] * _keeps_experts_in_float(model)
    if notes:
        layers = {name: m for name, m in layers.items() if m.stack != families.EXPERTS}
    count = Bytes(model, layers, sizes)

    def held(name: str, scheme: Scheme) -> Scheme:
        """Experts get the nearest groups that vLLM takes. Transformers drops their zero points."""
        if layers[name].stack != families.EXPERTS:
            return scheme
        asked = scheme.group_size if p.compress.size_mb else p.compress.group_size
        fitting = [size for size in _EXPERTS_GROUPS if divisor % size == 0]
        near = (size for size in fitting if size <= asked or asked == -1 or scheme.bits == 8)
        return Scheme(scheme.bits, next(near, fitting[-1]), symmetric=True)

    def size(name: str, matrix: Matrix, scheme: Scheme) -> int:
        return count.layer(name, integers.shapes(matrix.rows, matrix.columns, held(name, scheme)))

    def all_held(option: Option) -> Option:
        return option._replace(grids={n: held(n, cast(Scheme, s)) for n, s in option.grids.items()})

    offered = schemes.menu(layers, p.compress, size, count.other)
    return replace(
        offered,
        units=[list(map(all_held, unit)) for unit in offered.units],
        fixed=offered.fixed and all_held(offered.fixed),
        notes=[*offered.notes, *notes],
    )


def _keeps_experts_in_float(model: PreTrainedModel) -> bool:
    return families.of(model.config).has_float_stacks and structure.has_experts(model)
