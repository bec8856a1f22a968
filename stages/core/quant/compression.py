"""Quantizes a model block by block: by plain rounding, by GPTQ, or by AWQ with scale estimation.

Each block's result is a file of its own, so a stopped run can go on from the last save.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel

from stages.core.data import batches
from stages.core.data.examples import Examples
from stages.core.model import blocks, devices, forward, original_model, spilling, streaming
from stages.core.model.spilling import Spill
from stages.core.model.streaming import Replacements
from stages.core.pipeline import checks
from stages.core.quant import activations, artifact, footprint, schemes, sensitivity
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.gptq import folding, routed, sequential
from stages.core.quant.grid import Grid, round_to_nearest
from stages.core.quant.settings import Compress

_RESULT = "result"
_OUTSIDE = "outside"  # the part with all weights that are in no block


@dataclass(frozen=True)
class Method:
    """How to round, and what that needs besides the weights."""

    init: str  # gptq, awq or rtn
    examples: Examples
    measured: Path  # the sensitivities, for GPTQ
    settings: Compress  # for AWQ alone
    seed: int = 0


@torch.no_grad()
def quantize(
    model: PreTrainedModel,
    changed: Replacements,
    grids: Mapping[str, Grid[Any]],
    method: Method,
    device: torch.device,
    work: Path,
) -> Path:
    """Returns a folder in `work` that holds the artifact. `model` is of no use afterwards.

    `model` is mapped, and `changed` replaces its weights that were tuned or rotated.
    """
    result, examples = work / _RESULT, method.examples
    parts = _parts(model, changed, grids, device, work)
    if not grids or method.init == "rtn":
        if parts.missing() and (
            names := [n for n, grid in grids.items() if grid.needs_calibration]
        ):
            parts.largest_inputs = _largest_inputs(model, changed, names, examples, device, work)
        for name in tqdm(parts.missing(), desc="rounding", unit="block"):
            parts.write(name, QuantizedModel())
    elif method.init == "awq":
        torch.manual_seed(method.seed)
        sequences = [
            batch.tokens for batch in batches.in_order(examples, range(len(examples)), 1, device)
        ]
        whole = _awq(model, changed, grids, sequences, method.settings, device)
        artifact.write_part(result / "weights.safetensors", whole)
        grids = whole.schemes()
    else:
        loaded = sensitivity.calibration(examples, method.measured, device)
        _gptq(model, changed, loaded, parts, method.measured, Spill(work, device))
    artifact.finish(result, grids, init=method.init, **routed.counts(work))
    return result


def _parts(
    model: PreTrainedModel,
    changed: Replacements,
    grids: Mapping[str, Grid[Any]],
    device: torch.device,
    work: Path,
) -> "_Parts":
    spilling.drop_if_damaged(work)
    needed = footprint.result_bytes(model, grids, changed) - checks.used_disk(work)
    checks.require_room(work, needed, "the rounded weights", "choose a smaller model")
    return _Parts(model, changed, grids, device, work / _RESULT)


class _Parts:
    """The artifact's files: one for each block, and one for what lies outside them."""

    def __init__(
        self,
        model: PreTrainedModel,
        changed: Replacements,
        chosen: Mapping[str, Grid[Any]],
        device: torch.device,
        folder: Path,
    ) -> None:
        self.schemes, self._device, self._folder = chosen, device, folder
        self.largest_inputs: Mapping[str, Tensor] = {}  # for the weights that are rounded plainly
        stored = {n: w.data.detach for n, w in model.named_parameters() if n in chosen}
        self._weights: dict[str, Callable[[], Tensor]] = {**stored, **changed}
        self._names: dict[str, list[str]] = {name: [] for name in (_OUTSIDE, *blocks.find(model))}
        for name in self._weights:
            part = next((key for key in self._names if name.startswith(f"{key}.")), _OUTSIDE)
            self._names[part].append(name)

    def missing(self) -> list[str]:
        """Returns the names of the parts that are still to be written, in order."""
        return [part for part in self._names if not self._file(part).exists()]

    def write(self, part: str, done: QuantizedModel) -> None:
        """Writes a part. Whatever is to be quantized and not yet `done` is rounded plainly."""
        finished = QuantizedModel() | done
        for name in self._names[part]:
            if name in done.tensors or name in done.weights:
                continue
            if name in self.schemes:
                weight = self._weights[name]().to(self._device)
                rounded = round_to_nearest(weight, grid := self.schemes[name])
                if name in self.largest_inputs:
                    rounded = grid.calibrated(rounded, self.largest_inputs[name])
                finished.tensors[name] = rounded
            else:
                finished.weights[name] = self._weights[name]()
        artifact.write_part(self._file(part), finished)

    def _file(self, part: str) -> Path:
        return self._folder / f"{part}.safetensors"


def _largest_inputs(
    model: PreTrainedModel,
    changed: Replacements,
    names: list[str],
    examples: Examples,
    device: torch.device,
    work: Path,
) -> dict[str, Tensor]:
    """The hooks come first, since experts that have none are joined as they are placed."""
    where = original_model.for_comparing(model.config, devices.Placement(device, torch.float32))
    largest = activations.watch_inputs(model, names)
    streaming.place(model, changed, where, scratch=work)
    for batch in batches.by_tokens(examples, footprint.GPTQ_TOKENS_AT_ONCE[device.type], device):
        forward.hidden_states(model, batch)
    return largest()


def _awq(
    model: PreTrainedModel,
    changed: Replacements,
    chosen: Mapping[str, Grid[Any]],
    sequences: list[Tensor],
    settings: Compress,
    device: torch.device,
) -> QuantizedModel:
    from stages.core.quant import awq  # NNCF takes seconds to import

    streaming.stream(model, changed, devices.Placement(device, torch.float32), streaming.ALL)
    embeddings = schemes.embeddings(model)
    floats = {n: model.get_parameter(n).data.cpu() for n in changed if n not in chosen}
    # AWQ leaves the embeddings as they are, and NNCF would give them schemes of its own.
    tables = {n: w.data for n, w in model.named_parameters() if n in embeddings}
    rounded = {n: round_to_nearest(w, chosen[n]).map(Tensor.cpu) for n, w in tables.items()}
    whole = QuantizedModel(weights=floats) | awq.quantize(model, sequences, settings)
    return whole | QuantizedModel(rounded)


def _gptq(
    model: PreTrainedModel,
    changed: Replacements,
    loaded: list[batches.Batch],
    parts: _Parts,
    measured: Path,
    spill: Spill,
) -> None:
    saved = footprint.gptq_disk_bytes(model, sum(batch.tokens.numel() for batch in loaded))
    what = "the working files of the rounding"
    checks.require_room(
        spill.folder, saved - checks.used_disk(spill.folder), what, sensitivity.ADVICE
    )
    streaming.stream(model, changed, blocks_on=spill.device)
    if _OUTSIDE in parts.missing():
        rounded = {
            name: sequential.round_head(weight.data, parts.schemes[name], measured, spill.device)
            for name, weight in model.named_parameters()
            if weight is model.get_output_embeddings().weight and name in parts.schemes
        }
        parts.write(_OUTSIDE, QuantizedModel(rounded))

    if missing := parts.missing():
        stack = blocks.capture(model, loaded, spill.keep)
        folds = folding.find(model, loaded[0], spill.device)
        if not any(folds.values()):
            print("column scales would change this model's outputs, so it gets none")
        done = [block.name for block in stack.blocks].index(missing[0])
        results = sequential.round_blocks(stack, measured, parts.schemes, folds, spill, done)
        for part, matrices, vectors in results:
            parts.write(part, QuantizedModel(matrices, vectors))
