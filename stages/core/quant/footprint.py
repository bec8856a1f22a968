"""The bytes that quantized weights and GPTQ's working files take, from the model's shapes alone."""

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


def sensitivity_disk_bytes(model: PreTrainedModel, tokens: int) -> int:
    """Returns what their measurement takes, with two saves of one block's inputs in bf16."""
    return sensitivity_bytes(model, tokens) + 2 * 2 * _stream(model, tokens)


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
        + sum(layer.out_features**2 for name, layer in own if not name.endswith(experts.DOWN))
        for dense, own in zip(layers, routed, strict=True)
    ]


def above_four_bits(model: PreTrainedModel, schemes: dict[str, Scheme]) -> list[dict[str, Any]]:
    """Returns each kind of weight that an export holds in 8 bits or in float, the largest first."""
    found: dict[tuple[str, int], list[int]] = {}
    for name, weight in model.named_parameters():
        scheme = schemes.get(name)
        if schemes and (bits := scheme.bits if scheme else 16 if weight.ndim == 2 else 32) > 4:
            kind = re.sub(r"\.\d+(?=\.)", ".*", name)
            found.setdefault((kind, bits), []).append(exported_bytes(weight.shape, scheme))
    rows = [
        {"name": kind, "bits": bits, "count": len(sizes), "bytes": sum(sizes)}
        for (kind, bits), sizes in found.items()
    ]
    return sorted(rows, key=itemgetter("bytes"), reverse=True)


def exported_bytes(shape: torch.Size, scheme: Scheme | None) -> int:
    """Returns what a weight takes in an export. Of the float ones, only matrices are in 16 bits."""
    if scheme is None:
        return shape.numel() * (2 if len(shape) == 2 else 4)
    return scheme.bytes(shape.numel())
