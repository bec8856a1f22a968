"""Round-to-nearest quantization simulated in float, with a straight-through gradient."""

import torch
from torch import Tensor

from stages.core.quant import planning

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


def fake_quantize_weight(weight: Tensor, bits: int, group_size: int, symmetric: bool) -> Tensor:
    """Rounds `weight`, [outputs, inputs], in the groups that `compress` gives a linear layer."""
    width = weight.shape[1]
    size = width if group_size == -1 else width & -width if width % group_size else group_size
    if size != group_size and size < planning.SMALLEST_FALLBACK_GROUP:
        size, bits = width, max(bits, 8)
    return fake_quantize(weight.reshape(-1, size), bits, symmetric, smooth=True).view_as(weight)
