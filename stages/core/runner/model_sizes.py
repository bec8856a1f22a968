"""The counts that decide how much memory and disk a model takes. They need only its config."""

import copy
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from stages.core.model import blocks, loading
from stages.core.quant import footprint, layouts, schemes
from stages.core.quant.settings import Compress
from stages.core.quant.tensor import Scheme

# What autograd keeps of a block for each token, over the inputs and outputs of its linear layers.
_KEPT_FOR_BACKWARD = 1.27


@dataclass(frozen=True)
class Sizes:
    """Numbers of elements, unless a name says bytes."""

    weights: int
    outside: int  # weights that are in no block
    block: int  # those of the largest block
    blocks: int
    matrix: int  # those of the blocks' largest matrix
    widest: int  # the longest side of any of those matrices
    width: int
    vocabulary: int
    activations: int  # that one token leaves in one block for the backward pass
    cache: int  # keys and values of one token, in all blocks
    four_bit: int  # weights
    groups: int  # of those
    adapters: int
    stored_bytes: int  # of one weight in the checkpoint
    export_bytes: int
    gptq_disk_bytes: int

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
    four_bit = [
        layouts.of(scheme, shapes[name], settings.lora_rank)
        for name, scheme in chosen.items()
        if scheme.bits == 4
    ]
    adapters = sum(one.rank * sum(one.shape) for one in four_bit)

    total = sum(shape.numel() for shape in shapes.values())
    vocabulary, width = model.get_output_embeddings().weight.shape
    heads = config.num_attention_heads
    cached = (getattr(config, "num_key_value_heads", None) or heads) * (
        getattr(config, "head_dim", None) or width // heads
    )
    return Sizes(
        weights=total,
        outside=total - sum(per_block),
        block=max(per_block, default=0),
        blocks=len(found),
        matrix=max((a * b for a, b in sides), default=0),
        widest=max(map(max, sides), default=0),
        width=width,
        vocabulary=vocabulary,
        activations=round(_KEPT_FOR_BACKWARD * sum(map(sum, sides)) / max(1, len(found))),
        cache=2 * cached * len(found),
        four_bit=sum(one.shape[0] * one.shape[1] for one in four_bit),
        groups=sum(one.scale_shape[0] * one.scale_shape[1] for one in four_bit),
        adapters=adapters or settings.lora_rank * sum(a + b for a, b in sides),
        stored_bytes=stored_bytes,
        export_bytes=sum(_exported(shape, chosen.get(name)) for name, shape in shapes.items()),
        gptq_disk_bytes=footprint.gptq_disk_bytes(model, calibration_tokens),
    )


def _exported(shape: torch.Size, scheme: Scheme | None) -> int:
    if scheme is None:
        return shape.numel() * (2 if len(shape) > 1 else 4)
    per_group = 16 + (0 if scheme.symmetric else scheme.bits)
    return (shape.numel() * scheme.bits + shape.numel() // scheme.group_size * per_group) // 8
