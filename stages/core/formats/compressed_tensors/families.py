"""What vLLM expects of each family: which layers may have codes, and which it fuses."""

import re
from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedModel

from stages.core.errors import UserError
from stages.core.formats.format import Format
from stages.core.model import loading, structure
from stages.core.quant.inventory import Inventory

# The layers that vLLM holds as one matrix, by its name for that.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_FUSED_INTO = {layer: whole for whole, layers in _FUSED.items() for layer in layers}
_EXPERT = re.compile(r"(?<=\.experts)\.\d+\..*")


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


def fused(name: str) -> str:
    """Returns a name that the weight shares with those that vLLM holds in one matrix with it."""
    parent, _, layer = name.removesuffix(".weight").rpartition(".")
    return f"{parent}.{_FUSED_INTO.get(layer, layer)}"


def layers(model: PreTrainedModel, inventory: Inventory) -> Inventory:
    """Returns the matrices that get codes. Those with the same `stack` must have one scheme."""
    return {
        name: replace(matrix, stack=_EXPERT.sub("", fused(name)), fused="")
        for name, matrix in inventory.items()
        if matrix.role == "linear"
    }
