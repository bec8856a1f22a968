"""Simulates quantized activations and a quantized KV cache in a model's forward pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from stages.core.model import attention
from stages.core.quant import fake_quant
from stages.core.quant.fake_quant import FLOAT_BITS


@contextmanager
def low_bits(model: PreTrainedModel, activation_bits: int, kv_bits: int) -> Iterator[None]:
    """Rounds each token's input to the blocks' linear layers, and its keys and values by head.

    The backward pass belongs inside, as it may run blocks again.
    """

    def attend(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *a: Any, **k: Any
    ) -> Any:
        cached = fake_quant.fake_quantize(key, kv_bits), fake_quant.fake_quantize(value, kv_bits)
        return sdpa_attention_forward(module, query, *cached, *a, **k)

    def round_input(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return fake_quant.fake_quantize(inputs[0], activation_bits)

    with ExitStack() as stack:
        for layer in model.base_model.modules() if activation_bits < FLOAT_BITS else ():
            if isinstance(layer, nn.Linear):
                stack.enter_context(layer.register_forward_pre_hook(round_input))
        if kv_bits < FLOAT_BITS:
            stack.enter_context(attention.replacing_sdpa(model, f"quantmill_kv{kv_bits}", attend))
        yield
