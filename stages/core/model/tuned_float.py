"""The tuned model before any rounding: a LoRA adapter in PEFT's format, or else full weights."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from stages.core.base import artifacts, pins
from stages.core.model import loading, spilling
from stages.core.model.streaming import Replacements

_ADAPTER, _CONFIG = "adapter_model.safetensors", "adapter_config.json"
_WEIGHTS = "weights.safetensors"
_PREFIX, _A, _B = "base_model.model.", ".lora_A.weight", ".lora_B.weight"


def write(folder: Path, tuned: dict[str, Tensor], base: pins.Pin, **notes: Any) -> None:
    """Stores a learner's tensors, which are PEFT's adapters or the model's own weights.

    With no tensors, the folder only says that there is no such model.
    """
    artifacts.clear(folder)
    named = {_PREFIX + name.replace(".default.weight", ".weight"): t for name, t in tuned.items()}
    if layers := _layers(named):
        rank = len(named[_PREFIX + layers[0] + _A])
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base.name,
            "revision": base.version if base.kind == "hub" else None,
            "r": rank,
            "lora_alpha": rank,
            "target_modules": layers,
        }
        artifacts.write_json(folder / _CONFIG, config)
        spilling.write(folder / _ADAPTER, named)
    elif tuned:
        spilling.write(folder / _WEIGHTS, tuned)
    artifacts.write_manifest(folder, enabled=bool(tuned), **notes)


def notes(folder: Path) -> dict[str, Any]:
    """Returns what `write` was given, or nothing where a release without this folder has tuned."""
    return artifacts.read_manifest(folder) if folder.exists() else {}


def full_weights(folder: Path) -> dict[str, Tensor]:
    """Returns the tuned weights as maps of their file, or none if adapters were tuned."""
    return load_file(folder / _WEIGHTS) if notes(folder) and (folder / _WEIGHTS).exists() else {}


def replacements(folder: Path, model: PreTrainedModel, device: torch.device) -> Replacements:
    """Returns the means to compute each tuned weight of the mapped `model`, in fp32."""
    if weights := full_weights(folder):
        loading.apply_weights(model, weights)  # Rotations read the norms from the model itself.
        return {name: weight.detach for name, weight in weights.items()}
    adapter = load_file(folder / _ADAPTER)

    def merged(stored: Tensor, layer: str) -> Tensor:
        a, b = (adapter[_PREFIX + layer + key].to(device) for key in (_A, _B))
        return torch.addmm(stored.to(device).float(), b, a)

    return {
        f"{layer}.weight": partial(merged, model.get_parameter(f"{layer}.weight").data, layer)
        for layer in _layers(adapter)
    }


def _layers(adapter: dict[str, Tensor]) -> list[str]:
    return sorted(key[len(_PREFIX) : -len(_A)] for key in adapter if key.endswith(_A))
