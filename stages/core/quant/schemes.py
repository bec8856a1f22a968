"""Finds the matrices to quantize. It needs only shapes, so the model may be on the meta device."""

from torch import nn
from transformers import PreTrainedModel

from stages.core.model import structure
from stages.core.quant import planning
from stages.core.quant.inventory import Inventory, Matrix
from stages.core.quant.settings import Compress
from stages.core.quant.tensor import Scheme


def assign(model: PreTrainedModel, settings: Compress) -> dict[str, Scheme]:
    """Returns each weight's scheme as it is without a budget, by the weight's name."""
    return planning.uniform(inventory_of(model), settings)


def inventory_of(model: PreTrainedModel) -> Inventory:
    """Returns the weights of linear layers and embeddings. Routers and gates stay in float."""
    tables = embeddings(model)
    ends = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    linear = {f"{n}.weight" for n, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    linear -= structure.gates(model)
    found = {}
    for name, weight in model.named_parameters():
        if name in tables:
            of_tokens = len(weight) in map(len, ends)
            found[name] = Matrix(
                len(weight), weight.shape[1], "tokens" if of_tokens else "table", name
            )
        elif name in linear:
            experts = structure.kind_and_number(name)[0].partition("*")[0]
            stack = f"{experts}{weight.shape[1]}" if structure.is_expert(name) else name
            found[name] = Matrix(len(weight), weight.shape[1], "linear", stack)
    return found


def embeddings(model: PreTrainedModel) -> set[str]:
    """Returns the names of the embeddings' weights and the head's."""
    return {
        f"{name}.weight"
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Embedding) or layer is model.get_output_embeddings()
    }
