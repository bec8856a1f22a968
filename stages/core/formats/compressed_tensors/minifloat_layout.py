"""Writes and reads the layouts `nvfp4-pack-quantized` and `float-quantized`."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from stages.core.data.examples import Examples
from stages.core.formats.compressed_tensors import checkpoint, families, minifloats
from stages.core.formats.compressed_tensors.minifloats import E4M3, FP8, NVFP4, FloatTensor
from stages.core.formats.format import Export
from stages.core.model import loading, structure
from stages.core.model.streaming import Replacements
from stages.core.pipeline.settings import Params
from stages.core.quant import activations
from stages.core.quant.artifact import QuantizedModel

size_bytes = checkpoint.size_bytes


@dataclass(frozen=True)
class Minifloats:
    """The `checkpoint.Layout` of these entries. Only writing needs its fields."""

    global_scales: Mapping[str, float] = field(default_factory=dict)  # by `families.fused`
    dtype: torch.dtype = torch.bfloat16  # of FP8's scales: the model's own

    def group(self, weight: FloatTensor) -> dict[str, Any]:
        grid = weight.scheme
        both = {"num_bits": grid.bits, "type": "float", "symmetric": True}
        if isinstance(grid, FP8):
            layout, weights = "float-quantized", both | {"strategy": "channel"}
            inputs = both | {"strategy": "token", "dynamic": True}
        else:
            layout = "nvfp4-pack-quantized"
            weights = both | {"strategy": "tensor_group", "group_size": grid.group_size}
            weights |= {"scale_dtype": str(torch.float8_e4m3fn)}
            inputs = weights | {"dynamic": "local", "observer": "static_minmax"}
        rounded = {"input_activations": inputs} if grid.rounds_inputs else {}
        return {"format": layout, "weights": weights, **rounded}

    def tensors(self, name: str, weight: FloatTensor) -> dict[str, Tensor]:
        if isinstance(weight.scheme, FP8):
            codes = weight.packed.view(torch.float8_e4m3fn)
            return {"weight": codes, "weight_scale": weight.scales.to(self.dtype)}
        divisor = self.global_scales[families.fused(name)]
        # Only a scale below a 14,000th of the largest can change here, and none becomes 0.
        scales = (weight.scales.float() * divisor).clamp_(min=E4M3.least_normal / 2**E4M3.mantissa)
        tensors = {
            "weight_packed": weight.packed,
            "weight_scale": scales.to(torch.float8_e4m3fn),
            "weight_global_scale": torch.tensor([divisor]),
        }
        if weight.input_scale is not None:
            tensors["input_global_scale"] = weight.input_scale[0].clone()
        return tensors

    def unpacked(self, tensors: Mapping[str, Tensor], group: dict[str, Any]) -> FloatTensor:
        scales, narrow_inputs = tensors["weight_scale"], bool(group["input_activations"])
        if "weight_packed" not in tensors:
            codes = tensors["weight"].view(torch.uint8)
            return FloatTensor(codes, scales, FP8(8, codes.shape[1], narrow_inputs))
        grid = NVFP4(4, group["weights"]["group_size"], narrow_inputs)
        inputs = tensors["input_global_scale"].expand(len(scales), 1) if narrow_inputs else None
        divisors = tensors["weight_global_scale"].expand(len(scales), 1)
        return _Stored(tensors["weight_packed"], scales, grid, inputs, divisors)


@dataclass(frozen=True)
class _Stored(FloatTensor):
    """An NVFP4 weight whose E4M3 scales are still a map of its file."""

    divisors: Tensor | None = None  # [rows, 1]

    def dequantize(self) -> Tensor:
        assert self.divisors is not None
        return super().dequantize().div_(self.divisors)


def write(
    export: Export, p: Params, quantized: QuantizedModel, examples: Examples, device: torch.device
) -> dict[str, Any]:
    """Writes the checkpoint. The notes say whether Transformers can read it too."""
    config = loading.load_config(export.served.checkpoint)
    dtype = config.dtype if isinstance(config.dtype, torch.dtype) else torch.bfloat16
    layout = Minifloats(_global_scales(quantized.tensors), dtype)
    notes = checkpoint.write(export, p, quantized, examples, device, layout)
    # Transformers ignores the global scales of experts, and cannot unpack some families' at all.
    bits = {w.scheme.bits for name, w in quantized.tensors.items() if structure.is_expert(name)}
    return notes | {"only_vllm": 4 in bits or bool(bits and families.of(config).has_float_stacks)}


def weights(export: Export, model: PreTrainedModel, device: torch.device) -> Replacements:
    """Returns the means to compute each weight as the files hold it, in fp32."""
    return checkpoint.weights(export, model, device, Minifloats())


def round_inputs(export: Export, model: PreTrainedModel) -> None:
    """Makes the model round its layers' inputs as the files say."""
    activations.round_inputs(model, checkpoint.read(export, model, Minifloats()).tensors)


def _global_scales(tensors: Mapping[str, FloatTensor]) -> dict[str, float]:
    """Returns one for each matrix as vLLM holds it, which may be several layers.

    If those differed in any global scale, vLLM would only warn, and then compute wrongly.
    """
    fused: dict[str, list[FloatTensor]] = defaultdict(list)
    for name, weight in tensors.items():
        fused[families.fused(name)].append(weight)
    scales = {}
    for name, layers in fused.items():
        grids = {layer.scheme for layer in layers}
        inputs = {
            w.input_scale if w.input_scale is None else float(w.input_scale[0]) for w in layers
        }
        if len(grids) > 1 or len(inputs) > 1:
            raise ValueError(f"vLLM fuses {name}, whose layers differ in their grids or inputs")
        if isinstance(grid := grids.pop(), NVFP4):
            if grid.rounds_inputs and inputs == {None}:
                raise ValueError(f"the inputs of {name} have not been calibrated")
            scales[name] = minifloats.global_scale(max(float(w.scales.max()) for w in layers))
    return scales
