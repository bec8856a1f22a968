"""Simulates rounded weights, activations and KV caches, with a straight-through gradient."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from stages.core.model import attention
from stages.core.quant import schemes
from stages.core.quant.even_levels import spanning
from stages.core.quant.tensor import Scheme

FLOAT_BITS = 16  # stands for no rounding


def fake_quantize(
    values: Tensor, bits: int, symmetric: bool = False, smooth: bool = False
) -> Tensor:
    """Rounds to evenly spaced levels, 0 among them, that span each row of the last axis.

    The gradient passes straight through the rounding, and also knows that the error grows with the
    step. That is how a rotation learns to narrow the rows that matter. If `smooth`, the step counts
    as growing with the row's length rather than with its two extremes, which is less noisy.
    """
    if bits >= FLOAT_BITS:
        return values
    scheme, exact = Scheme(bits, values.shape[-1], symmetric), values.float()
    # These steps are never stored, so they stay in fp32 and keep their gradient.
    levels = spanning(exact, scheme.top, symmetric, lambda step: step.clamp(min=1e-20))
    with torch.no_grad():
        result = scheme.rounder(levels)(exact)
    if exact.requires_grad and torch.is_grad_enabled():
        size = exact.norm(dim=-1, keepdim=True).clamp(min=1e-20) if smooth else levels.step
        error = result - exact.detach()
        result = result + (exact - exact.detach()) + error * (size / size.detach() - 1)
    return result.to(values.dtype)


def fake_quantize_weight(weight: Tensor, bits: int, group_size: int, symmetric: bool) -> Tensor:
    """Rounds `weight`, [outputs, inputs], in the groups that `compress` gives a linear layer."""
    scheme = schemes.fitting(weight.shape[1], bits, group_size, symmetric)
    groups = weight.reshape(-1, scheme.group_size)
    return fake_quantize(groups, max(bits, scheme.bits), symmetric, smooth=True).view_as(weight)


@contextmanager
def low_bits(model: PreTrainedModel, activation_bits: int, kv_bits: int) -> Iterator[None]:
    """Rounds each token's input to the blocks' linear layers, and its keys and values by head.

    The backward pass belongs inside, as it may run blocks again.
    """

    def attend(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *a: Any, **k: Any
    ) -> Any:
        cached = fake_quantize(key, kv_bits), fake_quantize(value, kv_bits)
        return sdpa_attention_forward(module, query, *cached, *a, **k)

    def round_input(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return fake_quantize(inputs[0], activation_bits)

    with ExitStack() as stack:
        for layer in model.base_model.modules() if activation_bits < FLOAT_BITS else ():
            if isinstance(layer, nn.Linear):
                stack.enter_context(layer.register_forward_pre_hook(round_input))
        if kv_bits < FLOAT_BITS:
            stack.enter_context(attention.replacing_sdpa(model, f"quantmill_kv{kv_bits}", attend))
        yield
