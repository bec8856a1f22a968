"""Quantizes a model block by block: by plain rounding, by GPTQ, or by AWQ with scale estimation.

Each block's result is a file of its own, so a stopped run goes on at the first missing one.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel

from stages.core.base import artifacts, disk
from stages.core.base.errors import UserText
from stages.core.data import batches
from stages.core.data.examples import Examples
from stages.core.model import blocks, devices, heads, streaming
from stages.core.model.spilling import Spill
from stages.core.model.streaming import Replacements
from stages.core.quant import artifact, footprint, layouts, schemes, tensor
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.gptq import routed, sequential
from stages.core.quant.grids import Rounded
from stages.core.quant.settings import Compress
from stages.core.quant.tensor import Scheme

_OUTSIDE = "outside"  # the part with all weights that are in no block


@torch.no_grad()
def quantize(
    model: PreTrainedModel,
    rotated: Replacements,
    examples: Examples,
    settings: Compress,
    seed: int,
    device: torch.device,
    work: Path,
) -> Path:
    """Returns a folder in `work` that holds the artifact. `model` is of no use afterwards.

    `model` is mapped, and `rotated` replaces some of its weights.
    """
    chosen, result = schemes.assign(model, settings), result_in(work)
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    embeddings = schemes.embeddings(model)
    calibration = range(min(settings.calibration_samples, len(examples)))
    longest = max(len(examples[index].tokens) for index in calibration)

    _drop_if_damaged(work)
    needed = footprint.result_bytes(model, chosen, rotated)
    if chosen and settings.init == "gptq":
        needed += footprint.gptq_disk_bytes(model, len(calibration) * longest)
    what: UserText = "the working files of the rounding"
    advice: UserText = "lower compress.calibration_samples"
    disk.require_room(work, needed - disk.used(work), what, advice)

    parts = _Parts(model, rotated, chosen, device, result)
    if not chosen or settings.init == "rtn":
        for name in tqdm(parts.missing(), desc="rounding", unit="block"):
            parts.write(name, {})
    elif settings.init == "awq":
        from stages.core.quant import awq  # NNCF takes seconds to import

        torch.manual_seed(seed)
        streaming.stream(model, rotated, devices.Placement(device, torch.float32), streaming.ALL)
        floats = {n: model.get_parameter(n).data.cpu() for n in rotated if n not in chosen}
        sequences = [one.tokens for one in batches.in_order(examples, calibration, 1, device)]
        whole = QuantizedModel(weights=floats) | awq.quantize(model, sequences, settings)
        artifact.write_part(result / "weights.safetensors", whole)
        chosen = whole.schemes()
    else:
        size = max(1, footprint.GPTQ_TOKENS_AT_ONCE[device.type] // longest)
        loaded = list(batches.by_length(examples, calibration, size, devices.CPU.device))
        _gptq(streaming.stream(model, rotated), loaded, parts, seed, Spill(work, device))

    notes: dict[str, Any] = {"init": settings.init, "seed": seed, "lora_rank": settings.lora_rank}
    shaped = layouts.of_all(chosen, shapes, settings.lora_rank)
    matrices = [name for name, shape in shapes.items() if len(shape) > 1 and chosen]
    report = layouts.report(shaped, matrices, embeddings, settings)
    notes |= routed.counts(work)
    artifact.finish(result, chosen, **notes, report=report)
    return result


def result_in(work: Path) -> Path:
    """Returns the folder that `quantize` fills."""
    return work / "result"


class _Parts:
    """The artifact's files: one for each block, and one for what lies outside them."""

    def __init__(
        self,
        model: PreTrainedModel,
        rotated: Replacements,
        chosen: dict[str, Scheme],
        device: torch.device,
        folder: Path,
    ) -> None:
        self.schemes, self._device, self._folder = chosen, device, folder
        stored = {n: w.data.detach for n, w in model.named_parameters() if n in chosen}
        self._weights: dict[str, Callable[[], Tensor]] = {**stored, **rotated}
        self._names: dict[str, list[str]] = {name: [] for name in (_OUTSIDE, *blocks.find(model))}
        for name in self._weights:
            part = next((one for one in self._names if name.startswith(f"{one}.")), _OUTSIDE)
            self._names[part].append(name)

    def missing(self) -> list[str]:
        """Returns the names of the parts that are still to be written, in order."""
        return [part for part in self._names if not self._file(part).exists()]

    def write(self, part: str, rounded: dict[str, Rounded]) -> None:
        """Writes a part. Whatever is to be quantized and not yet `rounded` is rounded plainly."""
        found = QuantizedModel()
        for name in self._names[part]:
            if one := rounded.get(name):
                found.tensors[name] = tensor.from_grid(one.codes, one.grid, self.schemes[name])
            elif name in self.schemes:
                weight = self._weights[name]().to(self._device)
                found.tensors[name] = tensor.round_to_nearest(weight, self.schemes[name])
            else:
                found.weights[name] = self._weights[name]()
        artifact.write_part(self._file(part), found)

    def _file(self, part: str) -> Path:
        return self._folder / f"{part}.safetensors"


def _gptq(
    model: PreTrainedModel, calibration: list[batches.Batch], parts: _Parts, seed: int, spill: Spill
) -> None:
    if _OUTSIDE in parts.missing():
        parts.write(_OUTSIDE, {})
    if missing := parts.missing():
        head = heads.verified(model, calibration[0]).to(spill.device)
        stack = blocks.capture(model, calibration, spill.keep)
        done = [block.name for block in stack.blocks].index(missing[0])
        sequential.round_blocks(stack, head, parts.schemes, seed, spill, parts.write, done)


def _drop_if_damaged(work: Path) -> None:
    files = list(work.rglob("*.safetensors"))
    try:
        for file in files:
            safe_open(file, "pt")
    except SafetensorError:
        print(f"warning: {file} is truncated or damaged, so the rounding starts from its beginning")
        artifacts.clear(work)
    else:
        if files:
            print(f"resuming from the working files in {work}")
