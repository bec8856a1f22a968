"""Loads the float model to generate with: as it is, or with other weights."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import GenerationConfig, PreTrainedModel

from stages.core.model import loading, onednn, structure
from stages.core.model.devices import CPU, Placement
from stages.core.model.streaming import Changes


class _Widened(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def is_small(config: Any) -> bool:
    """Whether the model has at most about 2B weights, and so is cheap to run on a CPU."""
    return sum(weight.numel() for weight in loading.skeleton(config).parameters()) <= 2.2e9


def load(
    folder: Path, where: Placement, changes: Changes | None, generation: dict[str, Any]
) -> PreTrainedModel:
    """Returns the model, which computes in fp32 and generates as `preflight` has settled.

    Unless `where` is fp32, 16-bit matrices stay so, and each is widened only while it is used.
    """
    model = loading.load(folder) if where == CPU else loading.load_mapped(folder)
    replacements = changes(model) if changes else {}
    loading.untie_if_named(model, replacements)
    for name, make in replacements.items():
        weight = model.get_parameter(name)
        weight.data = make().to(where.device, where.dtype if weight.ndim > 1 else torch.float32)
    if where == CPU and not structure.has_state(model):  # Such a layer reads its weights itself.
        onednn.prepack(model)
    elif where != CPU:
        narrow = where.dtype != torch.float32
        for tensor in [*model.parameters(), *model.buffers()]:
            tensor.data = tensor.data.to(where.device)
            if tensor.is_floating_point() and not (narrow and tensor.ndim > 1):
                tensor.data = tensor.data.float()
        for module in list(model.modules()):
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight.dtype != torch.float32:
                    parametrize.register_parametrization(module, name, _Widened(), unsafe=True)
    model.generation_config = GenerationConfig(**generation)
    return model
