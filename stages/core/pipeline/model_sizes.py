"""The counts that decide how much memory and disk a model takes. They need only its config."""

import copy
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from stages.core.model import blocks, loading, structure
from stages.core.quant import footprint, layouts, schemes
from stages.core.quant.settings import Compress

# What autograd keeps of a block for each token, over the inputs and outputs of its linear layers.
_KEPT_FOR_BACKWARD = 1.27


@dataclass(frozen=True)
class Sizes:
    """Numbers of elements, unless a name says bytes."""

    weights: int
    active: int  # weights that one token passes through
    outside: int  # weights that are in no block
    block: int  # those of the largest block
    blocks: int
    matrix: int  # those of the blocks' largest matrix
    widest: int  # the longest side of any of those matrices
    width: int
    vocabulary: int
    activations: int  # that one token leaves in one block for the backward pass
    cache: int  # keys and values of one token, in all blocks
    tuned: int  # quantized weights that can learn
    groups: int  # of those
    code_bytes: int  # of those
    adapters: int  # on those
    float_adapters: int  # on the float model
    stored_bytes: int  # of one weight in the checkpoint
    export_bytes: int
    gptq_disk_bytes: int
    sensitivity_bytes: int
    measuring_bytes: int  # the most that those take on disk, while they are measured
    expert_moments: int = 0  # the statistics of those of a block's experts that are held at once

    @property
    def head(self) -> int:
        """The weights of the output head."""
        return self.vocabulary * self.width


def of(
    config: PreTrainedConfig, settings: Compress, rotated: bool = False, calibration_tokens: int = 0
) -> Sizes:
    """Counts them on a model without weights. A rotation unties the head."""
    stored_bytes = (config.dtype or torch.float32).itemsize
    model = loading.skeleton(copy.deepcopy(config))
    if rotated:
        loading.untie(model)
    chosen, found = schemes.assign(model, settings), list(blocks.find(model).values())
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    per_block = [sum(weight.numel() for weight in block.parameters()) for block in found]
    linear = [list(blocks.linear_layers(block).values()) for block in found]
    sides = [(one.in_features, one.out_features) for layers in linear for one in layers]
    shaped = layouts.of_all(chosen, shapes, settings.lora_rank)
    tuned = {name: layout for name, layout in shaped.items() if layouts.is_tuned(layout.scheme)}
    adapters = sum(layout.rank * sum(layout.shape) for layout in tuned.values())

    total = sum(shape.numel() for shape in shapes.values())
    uniform = sum(footprint.exported_bytes(one, chosen.get(name)) for name, one in shapes.items())
    vocabulary, width = model.get_output_embeddings().weight.shape
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    routed = [structure.routed(block) for block in found]
    experts = max(
        (len({structure.kind_and_number(n)[1] for n in one}) for one in routed), default=0
    )
    expert_sides = [(one.in_features, one.out_features) for own in routed for one in own.values()]
    idle = 1 - (getattr(config, "num_experts_per_tok", None) or experts) / max(1, experts)
    touched = sum(map(sum, sides)) - idle * sum(map(sum, expert_sides))  # by one token
    cached = (getattr(config, "num_key_value_heads", None) or heads) * (
        getattr(config, "head_dim", None) or width // heads
    )
    return Sizes(
        weights=total,
        active=round(total - idle * sum(a * b for a, b in expert_sides)),
        outside=total - sum(per_block),
        block=max(per_block, default=0),
        blocks=len(found),
        matrix=max((a * b for a, b in sides), default=0),
        widest=max(map(max, sides), default=0),
        width=width,
        vocabulary=vocabulary,
        activations=round(_KEPT_FOR_BACKWARD * touched / max(1, len(found))),
        cache=2 * cached * len(found),
        tuned=sum(shapes[name].numel() for name in tuned),
        groups=sum(shapes[name].numel() // chosen[name].group_size for name in tuned),
        code_bytes=sum(chosen[name].bytes(shapes[name].numel()) for name in tuned),
        adapters=adapters,
        float_adapters=settings.lora_rank * (sum(map(sum, sides)) - sum(map(sum, expert_sides))),
        stored_bytes=stored_bytes,
        export_bytes=round(min(settings.size_mb * 1e6, 1.01 * total))
        if settings.size_mb
        else uniform,
        sensitivity_bytes=footprint.sensitivity_bytes(model, calibration_tokens),
        measuring_bytes=footprint.sensitivity_disk_bytes(model, calibration_tokens),
        gptq_disk_bytes=footprint.gptq_disk_bytes(model, calibration_tokens),
        expert_moments=min(10 * 2**28, 10 * experts * max(map(max, expert_sides), default=0) ** 2),
    )
