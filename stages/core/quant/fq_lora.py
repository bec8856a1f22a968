"""NNCF's fake quantizers with absorbable LoRA adapters, `FQ(W + B·A)`.

NNCF would attach them to a model as hooks. Here they are called directly, so the model stays a
plain Transformers model.
"""

from typing import Any

import nncf
import torch
from nncf.common.quantization.structs import QuantizationScheme
from nncf.torch.function_hook.wrapper import (
    register_post_function_hook,
    wrap_model,
)
from nncf.torch.quantization import layers
from nncf.torch.quantization.quantize_functions import TuneRange
from torch import Tensor, nn

from stages.core.quant.grids import TOP, Grid, Rounded
from stages.core.quant.layouts import Layout
from stages.core.quant.tensor import QuantizedTensor, Scheme, from_grid

Quantizer = Any  # NNCF's AsymmetricLoraQuantizer or SymmetricLoraQuantizer
ADAPTERS = ("lora_A", "lora_B")


def build(layout: Layout) -> Quantizer:
    """Returns a quantizer with fp32 tensors, still to be filled.

    8-bit weights get the LoRA kind too, with an adapter that stays 0: NNCF's other kind compiles a
    C++ or CUDA extension on first use.
    """
    scheme, kind = (
        (QuantizationScheme.SYMMETRIC_LORA, layers.SymmetricLoraQuantizer)
        if layout.symmetric
        else (QuantizationScheme.ASYMMETRIC_LORA, layers.AsymmetricLoraQuantizer)
    )
    spec = layers.PTQuantizerSpec(
        num_bits=layout.bits,
        mode=scheme,
        signedness_to_force=True,
        narrow_range=False,
        half_range=False,
        scale_shape=tuple(layout.scale_shape),
        logarithm_scale=False,
    )
    quantizer = kind(spec, layers.PTLoraSpec(layout.rank, layout.shape, layout.grouped_shape))
    quantizer.float()  # NNCF's adapters are bf16, in which small updates round away.
    for tensor in tensors(quantizer).values():
        tensor.requires_grad_(layout.trainable)
    return quantizer


def tensors(quantizer: Quantizer) -> dict[str, nn.Parameter]:
    """Returns the adapters and the ranges by their names."""
    return {key: getattr(quantizer, key) for key in ADAPTERS} | ranges(quantizer)


def ranges(quantizer: Quantizer) -> dict[str, nn.Parameter]:
    """Returns the tensors that set each group's levels: `scale`, or a low end and a width."""
    symmetric = isinstance(quantizer, layers.SymmetricQuantizer)
    keys = ["scale"] if symmetric else ["input_low", "input_range"]
    return {key: getattr(quantizer, key) for key in keys}


@torch.no_grad()
def grid(quantizer: Quantizer) -> Grid:
    """Returns the levels that the quantizer rounds to."""
    if isinstance(quantizer, layers.SymmetricQuantizer):
        scale, middle = quantizer.scale, quantizer.levels // 2
        step = scale.abs().clamp(min=quantizer.eps) / middle
        return Grid(step, (scale <= -quantizer.eps).float() - middle)
    low, width = TuneRange.apply(
        quantizer.input_low, quantizer.input_range.abs() + quantizer.eps, quantizer.levels
    )
    step = width / (quantizer.levels - 1)
    return Grid(step, (low / step).round())


@torch.no_grad()
def set_grid(quantizer: Quantizer, levels: Grid) -> None:
    """Makes the quantizer round to `levels`, with its adapter at 0."""
    if isinstance(quantizer, layers.SymmetricQuantizer):
        middle = quantizer.levels // 2
        values = {"scale": levels.step * torch.where(levels.low == -middle, middle, -middle)}
    else:
        values = {
            "input_low": levels.step * levels.low,
            "input_range": levels.step * (quantizer.levels - 1),
        }
    for key, tensor in ranges(quantizer).items():
        tensor.copy_(values[key].view_as(tensor))
    quantizer.lora_B.zero_()


def mean_range(quantizer: Quantizer) -> float:
    """Returns the mean size of the tensor that sets each group's step."""
    *_, width = ranges(quantizer).values()
    return float(width.detach().abs().mean())


def range_groups(
    tuned: dict[str, Quantizer], sizes: dict[str, float], scale_lr: float
) -> list[dict[str, Any]]:
    """Returns optimizer groups in which ranges move at `scale_lr` times their `mean_range`."""
    return [
        {"params": list(ranges(one).values()), "lr": scale_lr * sizes[name], "weight_decay": 0.0}
        for name, one in tuned.items()
    ]


@torch.no_grad()
def quantize(quantizer: Quantizer, weight: Tensor) -> Tensor:
    """Returns `FQ(W + B·A)` in fp32."""
    with _uncompiled():
        return torch.as_tensor(quantizer.quantize(weight.float()))


def rounded(quantizer: Quantizer, weight: Tensor) -> Rounded:
    """Quantizes `weight` to 4 bits, and returns the int8 codes and their grid."""
    levels = grid(quantizer)
    groups = quantize(quantizer, weight).view(quantizer._lspec.weight_shape)
    return Rounded(groups.div_(levels.step).round_().to(torch.int8), levels, weight.shape)


def absorbed(quantizer: Quantizer, weight: Tensor, scheme: Scheme) -> QuantizedTensor:
    """Returns `FQ(W + B·A)` as packed codes, on the host."""
    levels = grid(quantizer)
    levels = Grid(*(one.view(len(weight), -1, 1) for one in (levels.step, levels.low)))
    groups = quantize(quantizer, weight.to(levels.step.device)).view(
        len(weight), -1, scheme.group_size
    )
    return from_grid(groups.div_(levels.step).round_(), levels, scheme).map(Tensor.cpu)


@torch.no_grad()
def backpropagate(
    quantizer: Quantizer, weight: Tensor, gradient: Tensor, accumulate: bool = False
) -> Tensor:
    """Sets the quantizer's gradients to NNCF's straight-through ones, given that of `quantize`.

    With `accumulate` they are added to those that it has. NNCF's own backward pass would run the
    quantizer twice more, and it gives a negative symmetric scale the gradient of its size, which
    has the wrong sign. Returns the gradient of `weight`, for which it overwrites `gradient`.
    """
    levels, a, b = grid(quantizer), quantizer.lora_A, quantizer.lora_B
    shape, per_group = quantizer._lspec.weight_shape, levels.step.shape
    exact = weight.to(torch.float32, copy=True).addmm_(b, a).view(shape).div_(levels.step)
    clipped = exact.clamp(levels.low, levels.low + TOP)
    side = exact.sub_(clipped).sign_()  # -1 below the range, 1 above it
    gradient = gradient.float().view(shape)
    rounding = clipped.round().sub_(clipped).mul_(gradient).sum_to_size(per_group)
    signed = torch.mul(gradient, side, out=clipped).sum_to_size(per_group)
    outside = clipped.mul_(side)
    inside, both = gradient.sub_(outside).view_as(weight), outside.sum_to_size(per_group)

    above, below = (both + signed) / 2, (both - signed) / 2
    width = rounding / TOP + above + below * quantizer.level_low / quantizer.level_high
    found = [
        (one, both if key == "input_low" else width * one.sign())
        for key, one in ranges(quantizer).items()
    ]
    if b.requires_grad:
        found += [(a, b.T @ inside), (b, inside @ a.T)]
    for one, own in found:
        one.grad = own.add_(one.grad) if accumulate and one.grad is not None else own
    return inside


def pack(model: nn.Module, quantizers: dict[str, Quantizer]) -> nn.Module:
    """Absorbs the adapters, and returns `model` with packed integers and their decoders."""
    model = wrap_model(model)
    for name, quantizer in quantizers.items():
        register_post_function_hook(model, name, 0, quantizer)
    with _uncompiled():
        packed: nn.Module = nncf.strip(model, do_copy=False, strip_format=nncf.StripFormat.DQ)
    return packed


def _uncompiled() -> Any:
    """NNCF would `torch.compile` its arithmetic, which takes a minute and needs a compiler."""
    return torch.compiler.set_stance("force_eager")
