"""Everything that is asked of NNCF: fake quantizers with absorbable LoRA adapters.

NNCF attaches its quantizers to a model as hooks. Here they are taken off and called directly, so
the model stays a plain Transformers model until it is exported.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import nncf
import torch
from nncf.common.quantization.structs import QuantizationScheme
from nncf.quantization.advanced_parameters import AdvancedCompressionParameters
from nncf.quantization.algorithms.weight_compression.torch_backend import (
    PTWeightCompressionAlgoBackend,
)
from nncf.torch.function_hook.hook_storage import decode_hook_name
from nncf.torch.function_hook.wrapper import (
    get_hook_storage,
    register_post_function_hook,
    wrap_model,
)
from nncf.torch.quantization import layers
from nncf.torch.quantization.quantize_functions import TuneRange
from torch import Tensor, nn

from stages.core.quant.grids import TOP, Grid, Rounded
from stages.core.quant.layouts import SMALLEST_FALLBACK_GROUP, Layout
from stages.core.quant.settings import Compress

Quantizer = Any  # NNCF's AsymmetricLoraQuantizer or SymmetricLoraQuantizer
ADAPTERS = ("lora_A", "lora_B")


def fit(
    model: nn.Module, calibration: list[Tensor], settings: Compress
) -> tuple[dict[str, Layout], dict[str, Quantizer], list[Tensor]]:
    """Run NNCF's weight compression, which leaves its hooks on `model`.

    Returns each weight's layout and quantizer, and the factors by which AWQ multiplies activations
    where it cannot fold them into the layer before. AWQ replaces some of the model's weights.
    """
    nncf.set_log_level(logging.WARNING)
    awq = settings.init == "awq"
    inputs = [{"input_ids": tokens, "use_cache": False} for tokens in calibration]
    with _without_svd():
        model = nncf.compress_weights(
            model,
            mode=nncf.CompressWeightsMode(settings.mode),
            group_size=settings.group_size,
            dataset=nncf.Dataset(inputs),
            subset_size=len(inputs),
            awq=awq,
            scale_estimation=awq,
            compression_format=nncf.CompressionFormat.FQ_LORA,
            advanced_parameters=AdvancedCompressionParameters(
                lora_adapter_rank=1,
                group_size_fallback_mode=nncf.GroupSizeFallbackMode.ADJUST,
                min_adjusted_group_size=SMALLEST_FALLBACK_GROUP,
            ),
        )
    layouts, fitted, activation_scales = {}, {}, []
    for hook_name, hook in get_hook_storage(model).named_hooks():
        if isinstance(hook, layers.SQMultiply):
            activation_scales.append(hook.scale.detach().flatten())
            continue
        name = decode_hook_name(hook_name)[1]
        layouts[name] = _layout(hook, list(model.get_parameter(name).shape), settings.lora_rank)
        fitted[name] = build(layouts[name])
        with torch.no_grad():
            for key, tensor in ranges(fitted[name]).items():
                tensor.copy_(getattr(hook, key))
            # B starts at 0, so the untuned student is exactly what the compression gave.
            fitted[name].lora_A.normal_(std=layouts[name].shape[1] ** -0.5)
    return layouts, fitted, activation_scales


@contextmanager
def _without_svd() -> Iterator[None]:
    """NNCF seeds each adapter with a full SVD of noise, and `fit` replaces the adapters anyway."""

    def zeros(noise: Tensor, rank: int) -> tuple[Tensor, Tensor]:
        return noise.new_zeros(noise.shape[0], rank), noise.new_zeros(rank, noise.shape[1])

    with mock.patch.object(PTWeightCompressionAlgoBackend, "init_lora_adapters", zeros):
        yield


def _layout(hook: Quantizer, shape: list[int], rank: int) -> Layout:
    grouped = hook.get_config().get("lspec", {}).get("weight_shape", shape)
    return Layout(
        bits=hook.num_bits,
        symmetric=isinstance(hook, layers.SymmetricQuantizer),
        shape=shape,
        grouped_shape=list(grouped),
        scale_shape=list(hook.scale_shape),
        rank=min(rank, *shape) if hook.num_bits == 4 else 1,
    )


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
        scale = quantizer.scale
        step = scale.abs().clamp(min=quantizer.eps) / 8
        return Grid(step, torch.where(scale > -quantizer.eps, -8.0, -7.0))
    low, width = TuneRange.apply(
        quantizer.input_low, quantizer.input_range.abs() + quantizer.eps, quantizer.levels
    )
    step = width / TOP
    return Grid(step, (low / step).round())


@torch.no_grad()
def set_grid(quantizer: Quantizer, levels: Grid) -> None:
    """Makes the quantizer round to `levels`, with its adapter at 0."""
    if isinstance(quantizer, layers.SymmetricQuantizer):
        values = {"scale": levels.step * torch.where(levels.low == -8, 8, -8)}
    else:
        values = {"input_low": levels.step * levels.low, "input_range": levels.step * TOP}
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


@torch.no_grad()
def backpropagate(quantizer: Quantizer, weight: Tensor, gradient: Tensor) -> Tensor:
    """Set the quantizer's gradients to NNCF's straight-through ones, given that of `quantize`.

    NNCF's own backward pass would run the quantizer twice more, and it gives a negative symmetric
    scale the gradient of its size, which has the wrong sign. Returns the gradient of `weight`,
    for which it overwrites `gradient`.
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
    for key, tensor in ranges(quantizer).items():
        tensor.grad = both if key == "input_low" else width * tensor.sign()
    if b.requires_grad:
        a.grad, b.grad = b.T @ inside, inside @ a.T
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
