"""The bytes that quantized weights and GPTQ's working files take, from the model's shapes alone."""

from collections.abc import Container

from transformers import PreTrainedModel

from stages.core.model import blocks
from stages.core.quant.tensor import Scheme

GPTQ_TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 8192}
# Arrays of calibration tokens × width that GPTQ has at once: the first block's inputs and, for the
# float and the quantized model each, a block's inputs, its two branches' outputs and its outputs.
GPTQ_STREAMS = 9


def result_bytes(model: PreTrainedModel, schemes: dict[str, Scheme], floats: Container[str]) -> int:
    """Returns the size of an artifact with these schemes, and with the `floats` in fp32."""
    total = 0
    for name, weight in model.named_parameters():
        if scheme := schemes.get(name):
            groups = weight.numel() // scheme.group_size
            total += weight.numel() * scheme.bits // 8 + groups * (2 if scheme.symmetric else 3)
        elif name in floats:
            total += 4 * weight.numel()
    return total


def gptq_disk_bytes(model: PreTrainedModel, tokens: int) -> int:
    """Returns the most that GPTQ's working files take, for so many tokens with their padding.

    Each block's inputs wait in bf16 until the backward pass replaces them by its sensitivities.
    """
    stream: int = tokens * model.get_input_embeddings().weight.shape[1]
    waiting = 0
    for block in blocks.find(model).values():
        outputs = [layer.out_features for layer in blocks.linear_layers(block).values()]
        waiting += 2 * max(stream, sum(count**2 + tokens for count in outputs))
    return waiting + GPTQ_STREAMS * 4 * stream
