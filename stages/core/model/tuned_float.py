"""The tuned model before any rounding: a LoRA adapter in PEFT's format, or else full weights."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.model import loading
from stages.core.model.streaming import Replacements
from stages.core.pipeline import artifacts

WEIGHTS = "weights.safetensors"


def full_weights(folder: Path) -> dict[str, Tensor]:
    """Returns the tuned weights as maps of their file, or none if adapters were tuned."""
    return load_file(folder / WEIGHTS) if (folder / WEIGHTS).exists() else {}


def replacements(folder: Path, model: PreTrainedModel, device: torch.device) -> Replacements:
    """Returns the means to compute each tuned weight of the mapped `model`, in fp32."""
    if not artifacts.read_manifest(folder)["enabled"]:
        return {}
    if weights := full_weights(folder):
        loading.apply_weights(model, weights)  # Rotations read the norms from the model itself.
        return {name: weight.detach for name, weight in weights.items()}
    import peft  # It takes seconds to import.

    # PEFT gets a twin that shares the mapped weights, and merges one layer at a time. The twin has
    # no config, by which PEFT would rename the layers of some architectures.
    shared = {id(weight): weight for weight in model.parameters()}
    twin = nn.ModuleDict(copy.deepcopy(dict(model.named_children()), shared))
    wrapped = peft.PeftModel(twin, config := peft.LoraConfig.from_pretrained(str(folder)))
    wrapped.load_adapter(folder, "default", torch_device="cpu", strict_adapter_check="error")

    def merged(layer: Any) -> Tensor:
        alone = copy.deepcopy(layer).to(device, torch.float32)
        alone.merge()
        return torch.as_tensor(alone.weight.data)

    layers: dict[str, Any] = dict(twin.named_modules())
    tables = {  # with the rows of tokens that the model had never learnt
        f"{name}.weight": copy.deepcopy(layers[name]).float().weight.detach()
        for name in config.trainable_token_indices or ()
    }
    loading.apply_weights(model, tables)  # A tied head reads its weight from the model itself.
    return {name: table.detach for name, table in tables.items()} | {
        f"{name}.weight": partial(merged, layer)
        for name, layer in layers.items()
        if isinstance(layer, peft.tuners.lora.LoraLayer)
    }
