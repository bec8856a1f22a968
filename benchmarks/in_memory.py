"""Students for the benchmarks and tests that run no stage."""

import copy
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from stages.core import paths
from stages.core.data.examples import Examples
from stages.core.formats import settings as formats
from stages.core.model import devices, loading, streaming
from stages.core.model.ranks import ALONE, Ranks
from stages.core.pipeline import pins
from stages.core.quant import artifact, compression, migration, schemes, sensitivity
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.settings import Compress
from stages.core.train.student import Student
from stages.core.train.trainable import quantizers
from stages.core.train.trainable.scales import FrozenCodes


def compress(
    model: PreTrainedModel,
    examples: Examples,
    settings: Compress,
    device: torch.device = devices.CPU.device,
) -> QuantizedModel:
    """Returns what the `compress` stage would store."""
    load = partial(copy.deepcopy, loading.with_linear_layers(model))
    with tempfile.TemporaryDirectory() as work:
        return artifact.read(compress_in(Path(work), load, examples, settings, device))


def compress_in(
    work: Path,
    load: Callable[[], PreTrainedModel],
    examples: Examples,
    settings: Compress,
    device: torch.device,
) -> Path:
    """Returns the artifact's folder. It measures the sensitivities, unless `work` has them."""
    chosen, measured = schemes.assign(model := load(), settings), work / "sensitivity"
    if settings.needs_sensitivity and not measured.exists():
        measure(measured, load(), examples, device)
    method = compression.Method(settings.init, examples, measured, settings)
    return compression.quantize(model, {}, chosen, method, device, work)


def measure(folder: Path, model: PreTrainedModel, examples: Examples, device: torch.device) -> None:
    """Does the work of the `sensitivity` stage. `model` is of no use afterwards."""
    loaded = sensitivity.calibration(examples, folder, device)
    sensitivity.measure(streaming.stream(model, blocks_on=device), loaded, 0, folder, device)


def frozen(
    model: PreTrainedModel,
    start: QuantizedModel,
    where: devices.Placement = devices.CPU,
    on_the_fly: bool = False,
) -> Student:
    """Takes over the float `model`, and returns a student with the codes of `start`."""
    model = start.applied_to(loading.with_linear_layers(model))
    tuned = FrozenCodes(model, start, where.device, ALONE)
    return Student(model, start, tuned, where, ALONE, on_the_fly)


def through_quantizers(
    model: PreTrainedModel,
    start: QuantizedModel,
    settings: Compress,
    where: devices.Placement = devices.CPU,
    ranks: Ranks = ALONE,
    full: bool = False,
    on_the_fly: bool = False,
) -> Student:
    """Takes over the float `model`, and returns a student that learns through the rounding."""
    model = start.applied_to(loading.with_linear_layers(model))
    sources = quantizers.sources(model, start, settings.init, {}, full)
    rank = settings.lora_rank
    tuned = quantizers.ThroughQuantizers(start, sources, rank, 0, full, where.device, ranks)
    return Student(model, start, tuned, where, ranks, on_the_fly)


def dequantized(tuned: bool = False, entry: str = "openvino") -> PreTrainedModel:
    """Returns the untuned or the tuned model of the current folder, whole and in fp32."""
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    quantized = migration.read(
        checkpoint,
        paths.COMPRESSED / entry,
        paths.TUNED / entry if tuned else None,
        formats.parse(entry).grids.grid,
    )
    model = loading.load_mapped(checkpoint)
    return streaming.stream(model, quantized.replacements(), resident_bytes=streaming.ALL)
