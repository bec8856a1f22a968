"""Adapters for released functions that took or gave a student with NNCF's fake quantizers."""

import logging
import tempfile
from pathlib import Path

import nncf
import torch
from nncf.quantization.advanced_parameters import AdvancedCompressionParameters
from nncf.torch.function_hook.hook_storage import decode_hook_name
from nncf.torch.function_hook.wrapper import get_hook_storage
from nncf.torch.quantization import layers
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.base import artifacts
from stages.core.data.examples import Examples
from stages.core.export import openvino_trace, verification
from stages.core.model import devices, loading
from stages.core.quant import artifact, compression, conversion, fq_lora
from stages.core.quant.fq_lora import Quantizer
from stages.core.quant.fq_state import Compressed, State
from stages.core.quant.layouts import Layout
from stages.core.quant.planning import SMALLEST_FALLBACK_GROUP
from stages.core.quant.settings import Compress
from stages.core.train import student
from stages.core.train.trainable import scales


class Student(student.Student):
    """A student whose state has frozen codes as float weights."""

    def state(self) -> State:
        return super().state().unpacked()


class FrozenCodes(scales.FrozenCodes):
    """Frozen codes whose state has them as float weights."""

    def state(self) -> State:
        return super().state().unpacked()


def compress(
    model: PreTrainedModel,
    examples: Examples,
    settings: Compress,
    seed: int,
    device: torch.device = devices.CPU.device,
    scratch: Path | None = None,
) -> tuple[Compressed, dict[str, list[str]]]:
    """Returns the student for an fp32 model in memory, and what became of each matrix."""
    with tempfile.TemporaryDirectory(dir=scratch) as work:
        model = loading.with_linear_layers(model)
        before = {name: weight.data.detach for name, weight in model.named_parameters()}
        folder = compression.quantize(model, {}, examples, settings, seed, device, Path(work))
        result = conversion.for_tuning(
            folder, model, before if settings.init == "awq" else {}, True
        )
        return result.unpacked(), artifacts.read_manifest(folder)["report"]


def read(folder: Path, tuned: Path | None = None) -> Compressed:
    """Returns the student in artifacts of either format."""
    if not tuned or artifacts.format_of(tuned) != artifact.FORMAT:
        return conversion.read(folder, tuned).unpacked()
    start, changes = conversion.read(folder).unpacked(), artifact.read(tuned)
    if artifacts.read_manifest(tuned).get("whole"):
        start.weights.clear()
        start.input_scales.clear()
    start.weights.update(changes.weights)
    for name, one in changes.tensors.items():
        fq_lora.set_grid(start.quantizers[name], one.grid())
        start.weights[name] = one.dequantize().half()
    return start


def export(folder: Path, checkpoint: Path, compressed: Compressed, examples: Examples) -> None:
    """Traces the float model, and exports the student from that."""
    quantized = conversion.absorbed(compressed, loading.load_mapped(checkpoint))
    with tempfile.TemporaryDirectory() as traced:
        openvino_trace.write(Path(traced), checkpoint)
        verification.export(folder, Path(traced), checkpoint, quantized, examples)


def fit(
    model: nn.Module, calibration: list[Tensor], settings: Compress
) -> tuple[dict[str, Layout], dict[str, Quantizer], list[Tensor]]:
    """Runs NNCF's weight compression, which leaves its hooks on `model`.

    Returns each weight's layout and quantizer, and the factors by which AWQ multiplies activations
    where it cannot fold them into the layer before. AWQ replaces some of the model's weights.
    """
    nncf.set_log_level(logging.WARNING)
    awq = settings.init == "awq"
    inputs = [{"input_ids": tokens, "use_cache": False} for tokens in calibration]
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
        fitted[name] = fq_lora.build(layouts[name])
        with torch.no_grad():
            for key, tensor in fq_lora.ranges(fitted[name]).items():
                tensor.copy_(getattr(hook, key))
            # B starts at 0, so the untuned student is exactly what the compression gave.
            fitted[name].lora_A.normal_(std=layouts[name].shape[1] ** -0.5)
    return layouts, fitted, activation_scales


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
