"""Students for the benchmarks and tests that run no stage."""

import tempfile
from pathlib import Path

import torch
from transformers import PreTrainedModel

from stages.core import paths
from stages.core.base import pins
from stages.core.data.examples import Examples
from stages.core.model import devices, loading, streaming
from stages.core.quant import compression, conversion, formats
from stages.core.quant.fq_state import Compressed
from stages.core.quant.settings import Compress


def compress(
    model: PreTrainedModel,
    examples: Examples,
    settings: Compress,
    full: bool = False,
    device: torch.device = devices.CPU.device,
) -> Compressed:
    """Returns the student that `finetune` would start from. `model` is of no use afterwards."""
    model = loading.with_linear_layers(model)
    # AWQ overwrites the weights from which its start is rebuilt.
    before = {n: w.data.detach for n, w in model.named_parameters() if settings.init == "awq"}
    with tempfile.TemporaryDirectory() as work:
        folder = compression.quantize(model, {}, examples, settings, 0, device, Path(work))
        return conversion.for_tuning(folder, model, before, full)


def dequantized(tuned: bool = False) -> PreTrainedModel:
    """Returns the untuned or the tuned model of the current folder, whole and in fp32."""
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    quantized = formats.read(checkpoint, paths.COMPRESSED, paths.TUNED if tuned else None)
    model = loading.load_mapped(checkpoint)
    return streaming.stream(model, quantized.replacements(), resident_bytes=streaming.ALL)
