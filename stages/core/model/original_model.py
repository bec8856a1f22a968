"""Loads the float model to generate with, with its own weights or others."""

from pathlib import Path

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from stages.core.model import devices, generation_config, loading, onednn, streaming, structure
from stages.core.model.devices import Placement

_MOST_WEIGHTS_IN_FP32 = 2_200_000_000


def is_small(config: PreTrainedConfig) -> bool:
    """Whether the model has at most about 2B weights, and so is cheap to run in fp32."""
    count: int = sum(weight.numel() for weight in loading.skeleton(config).parameters())
    return count <= _MOST_WEIGHTS_IN_FP32


def for_comparing(config: PreTrainedConfig, where: Placement) -> Placement:
    """Returns where to compute what is compared. The dtype follows the model, not the machine."""
    return Placement(where.device, torch.float32 if is_small(config) else torch.bfloat16)


def for_sampling(where: Placement) -> Placement:
    """Returns where to write text that needs no exactness: on a CPU, in bf16 if that is faster."""
    if where == devices.CPU:
        return Placement(where.device, devices.autocast_dtype(where.device))
    return where


def load(
    folder: Path,
    where: Placement,
    generation: generation_config.Settings,
    changes: streaming.Changes | None = None,
    sampled: bool = False,
    scratch: Path | None = None,
) -> PreTrainedModel:
    """Returns the placed model, which follows the `generation` settings.

    Its answers can be compared with another run's, unless it is only `sampled` from.
    `scratch` is as for `streaming.place`.
    """
    model = loading.load_mapped(folder)
    where = for_sampling(where) if sampled else for_comparing(model.config, where)
    streaming.place(model, changes(model) if changes else {}, where, scratch=scratch)
    # A layer with a state reads its weights itself.
    if where.device.type == "cpu" and not (
        structure.has_state(model) or streaming.is_streamed(model)
    ):
        onednn.prepack(model)
    model.generation_config = GenerationConfig(**generation)
    return model
