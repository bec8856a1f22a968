"""NNCF's AWQ with scale estimation (Lin et al., arXiv 2306.00978). It needs the whole model."""

import logging
from contextlib import ExitStack
from typing import Any

import nncf
import torch
from nncf.quantization.advanced_parameters import AdvancedCompressionParameters
from nncf.torch.function_hook.hook_storage import decode_hook_name
from nncf.torch.function_hook.wrapper import get_hook_storage
from nncf.torch.quantization import layers
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.errors import UserError
from stages.core.model import blocks
from stages.core.quant import schemes, tensor
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.settings import Compress
from stages.core.quant.tensor import QuantizedTensor, Scheme

_FITTING_ROUNDS = 4
_ROW_SPREAD = 0.25  # Rounding alone moves a row's fitted factor by a few percent at most.


@torch.no_grad()
def quantize(
    model: PreTrainedModel, calibration: list[Tensor], settings: Compress
) -> QuantizedModel:
    """Quantizes the fp32 `model` on sequences of [1, length]. It is of no use afterwards."""
    originals = {name: weight.data for name, weight in model.named_parameters()}
    inputs = [{"input_ids": tokens, "use_cache": False} for tokens in calibration]
    nncf.set_log_level(logging.WARNING)
    model = nncf.compress_weights(
        model,
        mode=nncf.CompressWeightsMode(settings.mode),
        group_size=settings.group_size,
        dataset=nncf.Dataset(inputs),
        subset_size=len(inputs),
        awq=True,
        scale_estimation=True,
        advanced_parameters=AdvancedCompressionParameters(
            group_size_fallback_mode=nncf.GroupSizeFallbackMode.ADJUST,
            min_adjusted_group_size=schemes.SMALLEST_FALLBACK_GROUP,
        ),
    )
    tensors, multipliers = {}, []
    for hook_name, hook in get_hook_storage(model).named_hooks():
        if isinstance(hook, layers.SQMultiply):
            multipliers.append(hook)
        else:
            name = decode_hook_name(hook_name)[1]
            tensors[name] = _decoded(hook, model.get_parameter(name).data, originals[name].shape)
    for name, layer in blocks.linear_layers(model).items():
        if (key := f"{name}.weight") in tensors and layer.bias is not None and layer.bias.any():
            _require_unscaled_rows(originals[key], tensors[key])
    others = {name: model.get_parameter(name).data for name in originals if name not in tensors}
    changed = {n: w.cpu() for n, w in others.items() if not torch.equal(w, originals[n])}
    input_scales = _input_scales(model, multipliers, calibration[0][:, :4])
    return QuantizedModel({n: t.map(Tensor.cpu) for n, t in tensors.items()}, changed, input_scales)


def rescaling(original: Tensor, rescaled: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the factors, [rows, 1] and [1, columns], that best turn one weight into the other."""
    products, squares = original * rescaled, original.square()
    rows = original.new_ones(len(original), 1)
    for _ in range(_FITTING_ROUNDS):
        columns = ((rows.T @ products) / (rows.T.square() @ squares)).nan_to_num(1.0)
        rows = ((products @ columns.T) / (squares @ columns.T.square())).nan_to_num(1.0)
    return rows, columns


def _decoded(decoder: Any, packed: Tensor, shape: torch.Size) -> QuantizedTensor:
    """NNCF packs codes in the same order, but without regard to rows."""
    parts, rows = decoder.state_dict(), shape[0]
    bits, scales = 8 * packed.numel() // shape.numel(), parts["_scale"].reshape(rows, -1)
    zero_points = parts.get("_zero_point")
    if zero_points is not None:
        zero_points = tensor.unpack(zero_points.flatten(), bits).view_as(scales)
    scheme = Scheme(bits, shape[1] // scales.shape[1], symmetric=zero_points is None)
    return QuantizedTensor(packed.reshape(rows, -1), scales, zero_points, scheme)


def _require_unscaled_rows(original: Tensor, quantized: QuantizedTensor) -> None:
    """AWQ folds its factors into the rows of the layer before, and forgets that layer's bias."""
    rows, _ = rescaling(original, quantized.dequantize())
    if ((rows / rows.median() - 1).abs() > _ROW_SPREAD).any():
        raise UserError(
            "AWQ's rescaling changed what the float model computes, as happens where the "
            "rescaled layers have biases. Set compress.init to gptq or rtn for this model."
        )


def _input_scales(model: nn.Module, multipliers: list[Any], tokens: Tensor) -> dict[str, Tensor]:
    """Returns the factors that AWQ could not fold, by the weight of the layer that each feeds."""
    scales: dict[str, Tensor] = {}
    waiting: list[Any] = []

    def see(name: str, *_: Any) -> None:
        if waiting:
            scales[f"{name}.weight"] = waiting.pop().scale.detach().flatten().cpu()

    with blocks.forward_hooks(blocks.linear_layers(model), see), ExitStack() as stack:
        for multiplier in multipliers:
            stack.enter_context(
                multiplier.register_forward_hook(lambda module, *_: waiting.append(module))
            )
        model(input_ids=tokens, use_cache=False)
    return scales
