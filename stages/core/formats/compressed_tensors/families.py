"""What vLLM expects of each family: the tensors' names, and the layers that it fuses.

A dense text model keeps the names that Transformers gives its layers. Any other needs a row here.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from stages.core.errors import UserError
from stages.core.formats.format import Format
from stages.core.model import loading, structure
from stages.core.quant.inventory import Inventory

EXPERTS = "experts"  # the `Matrix.stack` of every expert


@dataclass(frozen=True)
class Family:
    """How a family departs from the names of its modules in Transformers."""

    stored: Mapping[str, str] = field(default_factory=dict)  # parts of names, as the files say them
    modules: Mapping[str, str] = field(default_factory=dict)  # what vLLM calls these modules
    # Transformers reads its experts only as whole stacks in float, and vLLM also as codes.
    has_float_stacks: bool = False
    transposes_stacks: bool = False  # The files have them as [experts, inputs, outputs].

    def stored_name(self, name: str) -> str:
        """Returns what the files call a tensor."""
        for part, stored in self.stored.items():
            name = name.replace(part, stored)
        return name

    def target(self, layer: str) -> str:
        """Returns what names the layer in a config, for both Transformers and vLLM."""
        parts = [f"({p}|{self.modules[p]})" if p in self.modules else p for p in layer.split(".")]
        return layer if parts == layer.split(".") else "re:" + r"\.".join(parts) + "$"


_MIXTRAL = {".mlp.": ".block_sparse_moe."}
_MIXTRAL |= {".gate_proj.": ".w1.", ".up_proj.": ".w3.", ".down_proj.": ".w2."}
_GRANITE = {".experts.gate_up_proj": ".input_linear.weight", ".router.": ".router.layer."}
_GRANITE |= {".experts.down_proj": ".output_linear.weight"}
# Transformers 5 saves a new SigLIP tower without the parent that vLLM looks for.
_SIGLIP = {
    f"vision_tower.{part}.": f"vision_tower.vision_model.{part}."
    for part in ("embeddings", "encoder", "post_layernorm", "head")
}
_PLAIN = Family()
# By model type.
_FAMILIES = {
    **dict.fromkeys(["qwen3_moe", "glm4_moe", "lfm2"], _PLAIN),
    **dict.fromkeys(["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"], _PLAIN),
    **dict.fromkeys(["qwen3_vl", "idefics3", "smolvlm", "mistral3"], _PLAIN),
    **dict.fromkeys(["gemma4", "gemma4_text"], Family(has_float_stacks=True)),
    "qwen3_vl_moe": Family(has_float_stacks=True, transposes_stacks=True),
    "gemma3": Family(_SIGLIP),
    "mixtral": Family(_MIXTRAL),
    **dict.fromkeys(["granitemoe", "granitemoeshared"], Family(_GRANITE, has_float_stacks=True)),
    "granitemoehybrid": Family(_GRANITE, {"mamba": "mixer"}, has_float_stacks=True),
}
# The layers that vLLM holds as one matrix, by its name for that.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_FUSED_INTO = {layer: whole for whole, layers in _FUSED.items() for layer in layers}
_EXPERTS_WIDTH = 32  # vLLM's kernels for experts take only multiples of it.


def of(config: PreTrainedConfig) -> Family:
    """Returns the model's family."""
    return _FAMILIES.get(config.model_type, _PLAIN)


def require_family(entry: Format, checkpoint: Path) -> None:
    """Returns if vLLM can load this architecture's codes."""
    if not loading.is_causal(config := loading.load_config(checkpoint)):
        return
    model, kind = loading.skeleton(config), config.model_type
    if loading.has_transposed_layers(config):
        cause = "has transposed layers, whose codes Transformers cannot unpack"
    elif kind == "gpt_oss":
        cause = "has experts that vLLM reads only in float or in the original's own MXFP4"
    elif kind == "granitemoehybrid" and entry.name == "nvfp4" and structure.has_experts(model):
        cause = "has experts for which vLLM loads nvfp4a16 and fp8, but no scales of inputs"
    elif (traits := structure.unusual_traits(model)) and kind not in _FAMILIES:
        cause = (
            f"{traits[0]}, and beside dense text models {entry.name} is written only for "
            f"{', '.join(sorted(_FAMILIES))}"
        )
    elif experts_divisor(model) % _EXPERTS_WIDTH:
        cause = f"has experts whose widths are no multiples of {_EXPERTS_WIDTH}, as vLLM needs"
    else:
        return
    raise UserError(f"this {kind} model {cause}. Take {entry.name} out of export.formats.")


def experts_divisor(model: PreTrainedModel) -> int:
    """Returns the greatest number that divides the width of each expert's matrices, or 0."""
    stacks = structure.expert_stacks(model).values()
    layers: list[Any] = [layer for stack in stacks for layer in stack[0].children()]
    return math.gcd(*(layer.in_features for layer in layers))


def fused(name: str) -> str:
    """Returns a name that the weight shares with those that vLLM holds in one matrix with it."""
    parent, _, layer = name.removesuffix(".weight").rpartition(".")
    return f"{parent}.{_FUSED_INTO.get(layer, layer)}"


def layers(model: PreTrainedModel, inventory: Inventory) -> Inventory:
    """Returns the matrices that can have codes. Those with the same `stack` must have one scheme.

    vLLM needs one for the experts of a block, and Transformers one for those of the whole model.
    """
    return {
        name: replace(matrix, stack=EXPERTS if structure.is_expert(name) else fused(name), fused="")
        for name, matrix in inventory.items()
        if matrix.role == "linear"
    }
