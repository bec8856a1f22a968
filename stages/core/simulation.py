"""Plain rounding of weights, activations and the KV cache, simulated in float."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from stages.core import layouts

FLOAT_BITS = 16  # stands for no rounding


def rounded(values: Tensor, bits: int, symmetric: bool = False, smooth: bool = False) -> Tensor:
    """To evenly spaced levels, 0 among them, that span each row of the last axis.

    The gradient passes straight through the rounding, and also knows that the error grows with the
    step. That is how a rotation learns to narrow the rows that matter. If `smooth`, the step counts
    as growing with the row's length rather than with its two extremes, which is less noisy.
    """
    if bits >= FLOAT_BITS:
        return values
    top, exact = 2**bits - 1, values.float()
    least, most = exact.amin(-1, keepdim=True).clamp(max=0), exact.amax(-1, keepdim=True).clamp(0)
    if symmetric:  # The side with one more level goes to the largest value.
        step = torch.maximum(-least, most).clamp(min=1e-20) / 2 ** (bits - 1)
        low = (most > -least).float() - 2 ** (bits - 1)
    else:
        step = (most - least).clamp(min=1e-20) / top
        low = (least / step).round()
    with torch.no_grad():
        result: Tensor = (exact / step).round_().clamp_(low, low + top).mul_(step)
    if exact.requires_grad and torch.is_grad_enabled():
        size = exact.norm(dim=-1, keepdim=True).clamp(min=1e-20) if smooth else step
        error = result - exact.detach()
        result = result + (exact - exact.detach()) + error * (size / size.detach() - 1)
    return result.to(values.dtype)


def rounded_weight(weight: Tensor, bits: int, group_size: int, symmetric: bool) -> Tensor:
    """In the groups that `compress` gives a linear layer."""
    width = weight.shape[1]
    size = width if group_size == -1 else width & -width if width % group_size else group_size
    if size != group_size and size < layouts.SMALLEST_FALLBACK_GROUP:
        size, bits = width, max(bits, 8)
    return rounded(weight.reshape(-1, size), bits, symmetric, smooth=True).view_as(weight)


@contextmanager
def low_bits(model: PreTrainedModel, activation_bits: int, kv_bits: int) -> Iterator[None]:
    """Rounds each token's input to the blocks' linear layers, and its keys and values by head.

    The backward pass belongs inside, as it may run blocks again.
    """

    def attend(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *a: Any, **k: Any
    ) -> Any:
        cached = rounded(key, kv_bits), rounded(value, kv_bits)
        return sdpa_attention_forward(module, query, *cached, *a, **k)

    def round_input(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return rounded(inputs[0], activation_bits)

    with ExitStack() as stack:
        for layer in model.base_model.modules() if activation_bits < FLOAT_BITS else ():
            if isinstance(layer, nn.Linear):
                stack.enter_context(layer.register_forward_pre_hook(round_input))
        if kv_bits < FLOAT_BITS:
            ALL_ATTENTION_FUNCTIONS["sdpa"] = attend
            stack.callback(ALL_ATTENTION_FUNCTIONS.__delitem__, "sdpa")
        yield
