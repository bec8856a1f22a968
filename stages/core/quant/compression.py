"""Quantizes a model block by block: by plain rounding, by GPTQ, or by AWQ with scale estimation.

Each block's result is a file of its own, so a stopped run can go on from the last save.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel

from stages.core.data import batches
from stages.core.data.examples import Examples
from stages.core.model import blocks, devices, spilling, streaming
from stages.core.model.spilling import Spill
from stages.core.model.streaming import Replacements
from stages.core.pipeline import disk
from stages.core.quant import artifact, footprint, layouts, schemes, sensitivity
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.gptq import folding, head, routed, sequential
from stages.core.quant.grid import Grid, round_to_nearest
from stages.core.quant.settings import Compress
from stages.core.quant.tensor import Scheme

_RESULT = "result"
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
    chosen: dict[str, Scheme],
    measured: Path,
) -> Path:
    """Returns a folder in `work` that holds the artifact. `model` is of no use afterwards.

    `model` is mapped, and `rotated` replaces some of its weights. GPTQ needs the sensitivities
    in `measured`.
    """
    result = work / _RESULT
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    embeddings = schemes.embeddings(model)

    parts = _parts(model, rotated, chosen, device, work)
    if not chosen or settings.init == "rtn":
        for name in tqdm(parts.missing(), desc="rounding", unit="block"):
            parts.write(name, QuantizedModel())
    elif settings.init == "awq":
        torch.manual_seed(seed)
        sequences = [
            batch.tokens for batch in batches.in_order(examples, range(len(examples)), 1, device)
        ]
        whole = _awq(model, rotated, chosen, sequences, settings, device)
        artifact.write_part(result / "weights.safetensors", whole)
        chosen = whole.schemes()
    else:
        loaded = sensitivity.calibration(examples, measured, device)
        _gptq(model, rotated, loaded, parts, measured, Spill(work, device))

    notes: dict[str, Any] = {"init": settings.init, "seed": seed, "lora_rank": settings.lora_rank}
    shaped = layouts.of_all(chosen, shapes, settings.lora_rank)
    matrices = [name for name, shape in shapes.items() if len(shape) > 1 and chosen]
    report = layouts.report(shaped, matrices, embeddings, settings)
    notes |= routed.counts(work)
    artifact.finish(result, chosen, **notes, report=report)
    return result


@torch.no_grad()
def on_grids(
    model: PreTrainedModel,
    rotated: Replacements,
    examples: Examples,
    device: torch.device,
    work: Path,
    grids: Mapping[str, Grid[Any]],
    measured: Path,
) -> QuantizedModel:
    """Does as `quantize` with GPTQ, on any grids. It returns maps of files in `work`."""
    parts = _parts(model, rotated, grids, device, work)
    if grids:
        loaded = sensitivity.calibration(examples, measured, device)
        _gptq(model, rotated, loaded, parts, measured, Spill(work, device))
    for name in parts.missing():
        parts.write(name, QuantizedModel())
    return artifact.read(work / _RESULT, grids)


def _parts(
    model: PreTrainedModel,
    rotated: Replacements,
    grids: Mapping[str, Grid[Any]],
    device: torch.device,
    work: Path,
) -> "_Parts":
    spilling.drop_if_damaged(work)
    needed = footprint.result_bytes(model, grids, rotated) - disk.used(work)
    disk.require_room(work, needed, "the rounded weights", "choose a smaller model")
    return _Parts(model, rotated, grids, device, work / _RESULT)


class _Parts:
    """The artifact's files: one for each block, and one for what lies outside them."""

    def __init__(
        self,
        model: PreTrainedModel,
        rotated: Replacements,
        chosen: Mapping[str, Grid[Any]],
        device: torch.device,
        folder: Path,
    ) -> None:
        self.schemes, self._device, self._folder = chosen, device, folder
        stored = {n: w.data.detach for n, w in model.named_parameters() if n in chosen}
        self._weights: dict[str, Callable[[], Tensor]] = {**stored, **rotated}
        self._names: dict[str, list[str]] = {name: [] for name in (_OUTSIDE, *blocks.find(model))}
        for name in self._weights:
            part = next((key for key in self._names if name.startswith(f"{key}.")), _OUTSIDE)
            self._names[part].append(name)

    def missing(self) -> list[str]:
        """Returns the names of the parts that are still to be written, in order."""
        return [part for part in self._names if not self._file(part).exists()]

    def write(self, part: str, done: QuantizedModel) -> None:
        """Writes a part. Whatever is to be quantized and not yet `done` is rounded plainly."""
        found = QuantizedModel() | done
        for name in self._names[part]:
            if name in done.tensors or name in done.weights:
                continue
            if name in self.schemes:
                weight = self._weights[name]().to(self._device)
                found.tensors[name] = round_to_nearest(weight, self.schemes[name])
            else:
                found.weights[name] = self._weights[name]()
        artifact.write_part(self._file(part), found)

    def _file(self, part: str) -> Path:
        return self._folder / f"{part}.safetensors"


def _awq(
    model: PreTrainedModel,
    rotated: Replacements,
    chosen: dict[str, Scheme],
    sequences: list[Tensor],
    settings: Compress,
    device: torch.device,
) -> QuantizedModel:
    from stages.core.quant import awq  # NNCF takes seconds to import

    streaming.stream(model, rotated, devices.Placement(device, torch.float32), streaming.ALL)
    embeddings = schemes.embeddings(model)
    floats = {n: model.get_parameter(n).data.cpu() for n in rotated if n not in chosen}
    # AWQ leaves the embeddings as they are, and NNCF would give them schemes of its own.
    own = {n: w.data for n, w in model.named_parameters() if n in embeddings}
    rounded = {n: round_to_nearest(w, chosen[n]).map(Tensor.cpu) for n, w in own.items()}
    whole = QuantizedModel(weights=floats) | awq.quantize(model, sequences, settings)
    return whole | QuantizedModel(rounded)


def _gptq(
    model: PreTrainedModel,
    rotated: Replacements,
    loaded: list[batches.Batch],
    parts: _Parts,
    measured: Path,
    spill: Spill,
) -> None:
    saved = footprint.gptq_disk_bytes(model, sum(batch.tokens.numel() for batch in loaded))
    what = "the working files of the rounding"
    disk.require_room(spill.folder, saved - disk.used(spill.folder), what, sensitivity.ADVICE)
    streaming.stream(model, rotated, blocks_on=spill.device)
    if _OUTSIDE in parts.missing():
        own = model.get_output_embeddings().weight
        name = next(name for name, weight in model.named_parameters() if weight is own)
        rounded = head.quantize(own.data, parts.schemes[name], measured, spill.device)
        parts.write(_OUTSIDE, QuantizedModel({name: rounded}))

    if missing := parts.missing():
        stack = blocks.capture(model, loaded, spill.keep)
        folds = folding.find(model, loaded[0], spill.device)
        if not any(folds.values()):
            print("column scales would change this model's outputs, so it gets none")
        done = [block.name for block in stack.blocks].index(missing[0])
        results = sequential.round_blocks(stack, measured, parts.schemes, folds, spill, done)
        for part, matrices, vectors in results:
            parts.write(part, QuantizedModel(matrices, vectors))
