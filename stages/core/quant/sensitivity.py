"""The sensitivity artifact: what GPTQ needs of the float model, and each weight's predicted KL."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from stages.core.data import batches
from stages.core.data.batches import Batch
from stages.core.data.examples import Examples
from stages.core.model import blocks, devices, heads, spilling, streaming
from stages.core.model.spilling import Spill
from stages.core.model.streaming import Replacements
from stages.core.pipeline import artifacts, checks
from stages.core.quant import footprint, schemes
from stages.core.quant.gptq import fisher, hessian, recorder
from stages.core.quant.inventory import Inventory

ADVICE = "lower compress.calibration_samples"  # where the disk is too small
_BATCHING = "batching.json"
_SPREAD = 0.6  # a usual 1 - Σp², which is the squared length of the gradient at the logits


def calibration(examples: Examples, folder: Path, device: torch.device) -> list[Batch]:
    """Returns the batches of the measurement in `folder`, on whichever device it was begun."""
    if not (file := folder / _BATCHING).exists():
        with artifacts.replacing(file) as draft:
            draft.write_text(str(footprint.GPTQ_TOKENS_AT_ONCE[device.type]))
    return list(batches.by_tokens(examples, json.loads(file.read_bytes()), devices.CPU.device))


@torch.no_grad()
def measure(
    model: PreTrainedModel, loaded: list[Batch], seed: int, folder: Path, device: torch.device
) -> None:
    """Measures the streamed `model` into `folder`, going on from what is there."""
    tokens, spill = sum(batch.tokens.numel() for batch in loaded), Spill(folder, device)
    # What the host has no room for goes to the disk too. A GPU's room is not yet known.
    spilled = footprint.sensitivity_held_bytes(model, tokens) - spill.room(devices.CPU.device)
    needed = footprint.sensitivity_disk_bytes(model, tokens) + max(0, spilled)
    checks.require_room(folder, needed - checks.used_disk(folder), "the sensitivities", ADVICE)
    head = heads.verified(model, loaded[0])
    fisher.measure(blocks.capture(model, loaded, spill.keep), head, spill, seed)


@torch.no_grad()
def with_predictions(
    inventory: Inventory, model: PreTrainedModel, loaded: list[Batch], folder: Path
) -> Inventory:
    """Returns the inventory with what `measure` found."""
    kls, fused, names = {}, {}, list(blocks.find(model))
    for block in names:
        for key, value in fisher.stored(folder, block).items():
            layer, _, part = key.rpartition("/")
            if part == "kl":
                kls[f"{block}.{layer}.weight"] = value
            elif part == "input":
                fused[f"{block}.{layer}.weight"] = f"{block}/{int(value)}"

    # Tokens are read and predicted about as often as they occur, so only those rows count.
    ids = torch.cat([batch.tokens.flatten()[batch.scored] for batch in loaded])
    rows, counts = ids.unique(return_counts=True)
    shares, (moment, tokens) = counts / len(ids), fisher.head_inputs(folder)
    hessian.require_finite("some layers", moment, *kls.values())
    head, embedding = model.get_output_embeddings().weight, model.get_input_embeddings().weight
    for name, weight in model.named_parameters():
        if weight is head:
            fed = hessian.of_inputs(moment, tokens).shares()
            strength = _SPREAD * moment.trace()
            predict = partial(recorder.kl_by_group, weight[rows], strength, shares)
            kls[name] = torch.stack([predict(fed), predict(recorder.shares(moment.diagonal()))])
        if weight is embedding:
            unit = torch.nn.functional.normalize(weight[rows], dim=1)
            strength = fisher.stored(folder, names[0])[recorder.STREAM]
            even = torch.full_like(unit[0], 1 / unit.shape[1])
            as_embedding = recorder.kl_by_group(unit, strength, shares, even).expand(2, -1)
            kls[name] = kls.get(name, 0) + as_embedding
    return inventory | {
        name: replace(inventory[name], kl=(kl / tokens).tolist(), fused=fused.get(name, ""))
        for name, kl in kls.items()
        if name in inventory
    }


def measured_inventory(
    model: PreTrainedModel,
    changed: Replacements,
    examples: Examples,
    seed: int,
    folder: Path,
    device: torch.device,
) -> Inventory:
    """Measures the mapped `model` into `folder`, and returns its inventory with the predictions."""
    matrices = schemes.inventory_of(model)
    spilling.drop_if_damaged(folder)
    loaded = calibration(examples, folder, device)
    measure(streaming.stream(model, changed, blocks_on=device), loaded, seed, folder, device)
    return with_predictions(matrices, model, loaded, folder)
