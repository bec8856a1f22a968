"""NNCF's fake quantizers with absorbable LoRA adapters, `FQ(W + B·A)`.

NNCF would attach them to a model as hooks. Here they are called directly, so the model stays a
plain Transformers model.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from nncf.common.quantization.structs import QuantizationScheme
from nncf.torch.quantization import layers
from nncf.torch.quantization.quantize_functions import TuneRange
from torch import Tensor, nn

from stages.core.quant import layouts
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.even_levels import EvenLevels
from stages.core.quant.tensor import QuantizedTensor, Scheme

Quantizer = Any  # NNCF's AsymmetricLoraQuantizer or SymmetricLoraQuantizer
ADAPTERS = ("lora_A", "lora_B")


def build(scheme: Scheme, shape: Sequence[int], rank: int) -> Quantizer:
    """Returns a quantizer whose ranges are still to be filled, with an adapter that is 0.

    Weights that are not tuned get the LoRA kind too: NNCF's other kind compiles a C++ or CUDA
    extension on first use.
    """
    mode, kind = (
        (QuantizationScheme.SYMMETRIC_LORA, layers.SymmetricLoraQuantizer)
        if scheme.symmetric
        else (QuantizationScheme.ASYMMETRIC_LORA, layers.AsymmetricLoraQuantizer)
    )
    rows, groups = shape[0], shape[1] // scheme.group_size
    spec = layers.PTQuantizerSpec(
        num_bits=scheme.bits,
        mode=mode,
        signedness_to_force=True,
        narrow_range=False,
        half_range=False,
        scale_shape=(rows, groups, 1),
        logarithm_scale=False,
    )
    quantizer = kind(spec, layers.PTLoraSpec(1, list(shape), [rows, groups, scheme.group_size]))
    # NNCF's adapters are bf16, in which small updates round away, and no wider than a shard's rows.
    quantizer.lora_A = nn.Parameter(torch.zeros(rank, shape[1]), requires_grad=False)
    quantizer.lora_B = nn.Parameter(torch.zeros(rows, rank), requires_grad=False)
    return quantizer


def for_model(
    model: QuantizedModel, rank: int, seed: int, rows: Callable[[Tensor], Tensor]
) -> Iterator[tuple[str, Quantizer]]:
    """Yields a quantizer for some `rows` of each tensor: at its levels, and with a random A."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {name: tensor.shape for name, tensor in model.tensors.items()}
    for name, layout in layouts.of_all(model.schemes(), shapes, rank).items():
        tensor = model.tensors[name].map(rows)
        quantizer = build(tensor.scheme, tensor.shape, layout.rank)
        for key, values in _ranges_of(tensor).items():
            getattr(quantizer, key).data.copy_(values)
        quantizer.lora_A.normal_(std=tensor.shape[1] ** -0.5, generator=generator)
        yield name, quantizer


def _ranges_of(tensor: QuantizedTensor) -> dict[str, Tensor]:
    levels, scheme = tensor.grid(), tensor.scheme
    if scheme.symmetric:
        return {"scale": tensor.scales[..., None].float() * scheme.middle}
    return {"input_low": levels.step * levels.low, "input_range": levels.step * scheme.top}


def mean_range(tensor: QuantizedTensor) -> float:
    """Returns the mean size of the range that sets each group's step."""
    *_, width = _ranges_of(tensor).values()
    return float(width.abs().mean())


def tensors(quantizer: Quantizer) -> dict[str, nn.Parameter]:
    """Returns the adapters and the ranges by their names."""
    return {key: getattr(quantizer, key) for key in ADAPTERS} | ranges(quantizer)


def ranges(quantizer: Quantizer) -> dict[str, nn.Parameter]:
    """Returns the tensors that set each group's levels: `scale`, or a low end and a width."""
    symmetric = isinstance(quantizer, layers.SymmetricQuantizer)
    keys = ["scale"] if symmetric else ["input_low", "input_range"]
    return {key: getattr(quantizer, key) for key in keys}


@torch.no_grad()
def grid(quantizer: Quantizer) -> EvenLevels:
    """Returns the levels that the quantizer rounds to."""
    if isinstance(quantizer, layers.SymmetricQuantizer):
        scale, middle = quantizer.scale, quantizer.levels // 2
        step = scale.abs().clamp(min=quantizer.eps) / middle
        return EvenLevels(step, (scale <= -quantizer.eps).float() - middle)
    low, width = TuneRange.apply(
        quantizer.input_low, quantizer.input_range.abs() + quantizer.eps, quantizer.levels
    )
    step = width / (quantizer.levels - 1)
    return EvenLevels(step, (low / step).round())


@torch.no_grad()
def quantize(quantizer: Quantizer, weight: Tensor) -> Tensor:
    """Returns `FQ(W + B·A)` in fp32."""
    # NNCF would `torch.compile` its arithmetic, which takes a minute and needs a compiler.
    with torch.compiler.set_stance("force_eager"):
        return torch.as_tensor(quantizer.quantize(weight.float()))


def absorbed(quantizer: Quantizer, weight: Tensor, scheme: Scheme) -> QuantizedTensor:
    """Returns `FQ(W + B·A)` as packed codes on the host, with its scales still in fp32."""
    levels = grid(quantizer)
    groups = quantize(quantizer, weight).view(len(weight), -1, scheme.group_size)
    packed = scheme.pack(groups, levels)
    return replace(packed, scales=levels.step[..., 0].copysign(packed.scales)).map(Tensor.cpu)


@torch.no_grad()
def backpropagate(quantizer: Quantizer, weight: Tensor, gradient: Tensor) -> Tensor:
    """Adds NNCF's straight-through gradients to the quantizer's, given that of `quantize`.

    NNCF's own backward pass would run the quantizer twice more, and it gives a negative symmetric
    scale the gradient of its size, which has the wrong sign. Returns the gradient of `weight`, for
    which it overwrites `gradient`.
    """
    levels, a, b = grid(quantizer), quantizer.lora_A, quantizer.lora_B
    shape, per_group, top = quantizer._lspec.weight_shape, levels.step.shape, quantizer.levels - 1
    exact = weight.to(torch.float32, copy=True).addmm_(b, a).view(shape).div_(levels.step)
    clipped = exact.clamp(levels.low, levels.low + top)
    side = exact.sub_(clipped).sign_()  # -1 below the range, 1 above it
    gradient = gradient.float().view(shape)
    rounding = clipped.round().sub_(clipped).mul_(gradient).sum_to_size(per_group)
    signed = torch.mul(gradient, side, out=clipped).sum_to_size(per_group)
    outside = clipped.mul_(side)
    inside, both = gradient.sub_(outside).view_as(weight), outside.sum_to_size(per_group)

    above, below = (both + signed) / 2, (both - signed) / 2
    width = rounding / top + above + below * quantizer.level_low / quantizer.level_high
    gradients = [
        (tensor, both if key == "input_low" else width * tensor.sign())
        for key, tensor in ranges(quantizer).items()
    ]
    if b.requires_grad:
        gradients += [(a, b.T @ inside), (b, inside @ a.T)]
    for tensor, grad in gradients:
        tensor.grad = grad if tensor.grad is None else grad.add_(tensor.grad)
    return inside
