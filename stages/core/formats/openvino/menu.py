"""The schemes that each weight of an OpenVINO export may have, and their bytes in the trace."""

from transformers import PreTrainedModel

from stages.core.formats.format import Format, Sizes
from stages.core.pipeline.settings import Params
from stages.core.quant import artifact, schemes
from stages.core.quant.inventory import Inventory, Matrix
from stages.core.quant.planning import Menu
from stages.core.quant.tensor import Scheme

grid = artifact.even_grid


def menu(
    entry: Format, p: Params, model: PreTrainedModel, inventory: Inventory, sizes: Sizes
) -> Menu:
    """`sizes` is what `tracing.count_bytes` gave. A graph may hold a matrix more than once."""
    traced = {name: held for name, held in sizes["matrices"].items() if name in inventory}
    copies = {name: count for name, (_, count) in traced.items()}

    def size(name: str, matrix: Matrix, scheme: Scheme) -> int:
        return int(copies.get(name, 1) * scheme.bytes(matrix.rows * matrix.columns))

    replaced = sum(count for count, _ in traced.values()) * (p.compress.mode != "none")
    return schemes.menu(inventory, p.compress, size, sizes["bytes"] - replaced)
