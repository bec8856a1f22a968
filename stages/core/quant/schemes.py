"""Chooses each weight's scheme. It needs only shapes, so the model may be on the meta device."""

from torch import nn
from transformers import PreTrainedModel

from stages.core.base.errors import UserError
from stages.core.model import structure
from stages.core.quant import layouts
from stages.core.quant.settings import Compress
from stages.core.quant.tensor import Scheme


def assign(model: PreTrainedModel, settings: Compress) -> dict[str, Scheme]:
    """Returns the scheme of each linear layer's and each embedding's weight, by its name.

    Routers and gates get none, and so stay in float.
    """
    if settings.mode == "none":
        return {}
    eight_bit = embeddings(model)
    linear = {f"{n}.weight" for n, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    linear -= structure.gates(model)
    found = {}
    for name, weight in model.named_parameters():
        if name in eight_bit:
            found[name] = Scheme(8, weight.shape[-1], symmetric=False)
        elif name in linear:
            found[name] = _of_linear(weight.shape[-1], settings)
    if not any(scheme.bits == 4 for scheme in found.values()):
        raise UserError(
            f"compress.group_size {settings.group_size} fits none of this model's layers. "
            "Choose a divisor of its hidden size, or -1 for one group per row."
        )
    return found


def embeddings(model: PreTrainedModel) -> set[str]:
    """Returns the names of the embeddings' weights and the head's."""
    return {
        f"{name}.weight"
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Embedding) or layer is model.get_output_embeddings()
    }


def _of_linear(width: int, settings: Compress) -> Scheme:
    size = width if settings.group_size == -1 else settings.group_size
    if width % size or size % 2:
        size = width & -width  # the largest power of two that divides it
        if size < layouts.SMALLEST_FALLBACK_GROUP:
            return Scheme(8, width, symmetric=False)
    return Scheme(4, size, settings.mode == "int4_sym")
