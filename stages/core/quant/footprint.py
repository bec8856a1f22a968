"""The bytes that quantized weights and GPTQ's working files take, from the model's shapes alone."""

import math
import re
from collections.abc import Container, Mapping
from operator import itemgetter
from typing import Any

import torch
from transformers import PreTrainedModel

from stages.core.model import blocks, experts, structure
from stages.core.quant.grid import Grid
from stages.core.quant.tensor import Scheme

GPTQ_TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 8192}
LOGITS = {"cpu": 2**24, "cuda": 2**27}  # that are computed at once
EXPERT_MOMENTS = {"cpu": 2**25, "cuda": 2**28}  # elements of the experts' that are rounded at once
# Arrays of calibration tokens × width that GPTQ has at once: the first block's inputs and, for the
# float and the quantized model each, a block's inputs, its two branches' outputs and its outputs.
GPTQ_STREAMS = 9


def result_bytes(
    model: PreTrainedModel, schemes: Mapping[str, Grid[Any]], floats: Container[str]
) -> int:
    """Returns about the size of an artifact with these schemes, and with the `floats` in fp32."""
    return sum(
        schemes[name].bytes(weight.numel()) if name in schemes else 4 * weight.numel()
        for name, weight in model.named_parameters()
        if name in schemes or name in floats
    )


def sensitivity_bytes(model: PreTrainedModel, tokens: int) -> int:
    """Returns the size of the sensitivities, for so many tokens with their padding."""
    width: int = model.get_output_embeddings().in_features
    return sum(_sensitivities(model, tokens)) + 4 * width**2


def checkpoint_stride(depth: int) -> int:
    """Returns of every how many blocks the measurement holds the inputs, whatever the memory."""
    return math.ceil(math.sqrt(depth))


def sensitivity_disk_bytes(model: PreTrainedModel, tokens: int) -> int:
    """Returns what their measurement takes, with saves of the checkpoints and two of gradients."""
    depth = len(blocks.find(model))
    saves = depth // checkpoint_stride(depth) + 2
    return sensitivity_bytes(model, tokens) + saves * 2 * _stream(model, tokens)


def sensitivity_held_bytes(model: PreTrainedModel, tokens: int) -> int:
    """Returns the activations that the measurement must hold, in memory or else on disk.

    They are the first inputs in fp32 and, in bf16, the checkpoints, the inputs between two of
    those, and two gradients.
    """
    depth = len(blocks.find(model))
    stride = checkpoint_stride(depth)
    return (4 + 2 * (depth // stride + stride + 2)) * _stream(model, tokens)


def measuring_bytes(stack: blocks.Stack, block: blocks.Block) -> int:
    """Returns about what a block takes while it is measured: weights, moments and one batch."""
    dense, routed = _shapes(block)
    tokens = max(batch.tokens.numel() for batch in stack.batches)
    # A token passes through about 8 experts of 3 matrices at most, and each gets a copy of it.
    channels = sum(map(sum, dense + routed[: 8 * 3]))
    moments = sum(rows**2 for rows, _ in dense + routed) + sum(size**2 for _, size in set(dense))
    weights = sum(shape.numel() for shape in dense + routed)
    return 4 * (weights + moments + 2 * tokens * channels)


def working_bytes(stack: blocks.Stack, device: torch.device, head_elements: int = 0) -> int:
    """Returns about the most that measuring or rounding a block needs, beside kept activations.

    Too little only costs time, since `Spill.within_memory` then makes room.
    """
    needs = [2 * head_elements + 16 * min(LOGITS[device.type], head_elements)]
    for block in stack.blocks:
        dense, routed = _shapes(block)
        sizes = [shape.numel() for shape in dense + routed]
        squares = [max(shape) ** 2 for shape in dense + routed]
        together = min(sum(squares[len(dense) :]) // 3, EXPERT_MOMENTS[device.type])
        rounding = 4 * max(7 * max(squares, default=0) + 14 * max(sizes, default=0), 10 * together)
        copies = 2 * (4 + 2) * sum(sizes)  # for each model one in fp32, and one narrowed
        needs.append(max(measuring_bytes(stack, block), copies + rounding))
    return max(needs)


def _shapes(block: blocks.Block) -> tuple[list[torch.Size], list[torch.Size]]:
    """Returns those of the block's dense layers, and of its experts'."""
    dense, routed = (
        [layer.weight.shape for layer in layers(block.module).values()]
        for layers in (structure.dense, structure.routed)
    )
    return dense, routed


def gptq_disk_bytes(model: PreTrainedModel, tokens: int) -> int:
    """Returns what two saves of both models' hidden states take, while GPTQ rounds."""
    return 2 * 2 * 4 * _stream(model, tokens)


def _stream(model: PreTrainedModel, tokens: int) -> int:
    return int(tokens * model.get_input_embeddings().weight.shape[1])


def _sensitivities(model: PreTrainedModel, tokens: int) -> list[int]:
    """For each block, in bf16: each layer's triangle, and a dense one's number for a token."""
    layers = (structure.dense(block).values() for block in blocks.find(model).values())
    routed = (structure.routed(block).items() for block in blocks.find(model).values())
    return [
        sum(layer.out_features**2 + 2 * tokens for layer in dense)
        + sum(layer.out_features**2 for name, layer in theirs if not name.endswith(experts.DOWN))
        for dense, theirs in zip(layers, routed, strict=True)
    ]


def above_four_bits(model: PreTrainedModel, schemes: dict[str, Scheme]) -> list[dict[str, Any]]:
    """Returns each kind of weight that an export holds in 8 bits or in float, the largest first."""
    by_kind: dict[tuple[str, int], list[int]] = {}
    for name, weight in model.named_parameters():
        scheme = schemes.get(name)
        if schemes and (bits := scheme.bits if scheme else 16 if weight.ndim == 2 else 32) > 4:
            kind = re.sub(r"\.\d+(?=\.)", ".*", name)
            by_kind.setdefault((kind, bits), []).append(exported_bytes(weight.shape, scheme))
    rows = [
        {"name": kind, "bits": bits, "count": len(sizes), "bytes": sum(sizes)}
        for (kind, bits), sizes in by_kind.items()
    ]
    return sorted(rows, key=itemgetter("bytes"), reverse=True)


def exported_bytes(shape: torch.Size, scheme: Scheme | None) -> int:
    """Returns what a weight takes in an export. Of the float ones, only matrices are in 16 bits."""
    if scheme is None:
        return shape.numel() * (2 if len(shape) == 2 else 4)
    return scheme.bytes(shape.numel())
