"""Runs a mapped model with one block in memory at a time."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.model import blocks, devices, loading, onednn
from stages.core.model.devices import CPU, Placement
from stages.core.model.wrappers import Wrapper, map_tensors

# Weights that differ from the checkpoint's, by name. Each is computed when it is needed.
Replacements = Mapping[str, Callable[[], Tensor]]
Changes = Callable[[PreTrainedModel], Replacements]  # gives those of a newly loaded model

ALL = 2**62  # bytes: every block is resident
HOST_RESIDENT_BYTES = 2**31
GPU_RESIDENT_SHARE = 0.7  # of its free memory; activations and the fp32 head need the rest


class StreamedBlock(Wrapper):
    """A block whose weights stay in their files. Each call runs on a copy, which it then drops."""

    def __init__(
        self, block: nn.Module, name: str, replacements: Replacements, where: Placement
    ) -> None:
        super().__init__(
            block, lambda _, *args, **kwargs: run_on(where.device, self.load(), *args, **kwargs)
        )
        self._prefix, self._replacements, self._where = name, replacements, where

    def load(self, device: torch.device | None = None) -> nn.Module:
        """Returns a copy of the block in memory of its own, ready to compute."""
        where = Placement(device or self._where.device, self._where.dtype)
        copies: dict[int, Any] = {}
        for key, stored in self.wrapped.named_parameters():
            weight = _placed(f"{self._prefix}.{key}", stored, self._replacements, where)
            own = weight.clone() if weight.data_ptr() == stored.data_ptr() else weight
            copies[id(stored)] = nn.Parameter(own, requires_grad=False)
        return copy.deepcopy(self.wrapped, copies).to(where.device)


def stream(
    model: PreTrainedModel,
    replacements: Replacements | None = None,
    where: Placement = CPU,
    resident_bytes: int = 0,
    blocks_on: torch.device | None = None,
) -> PreTrainedModel:
    """Makes a mapped model compute on `where`, and returns it.

    What lies outside the blocks is loaded now, and so are as many blocks as `resident_bytes` hold.
    Blocks that are not resident may compute on another device, `blocks_on`.
    """
    replacements = replacements or {}
    loading.untie_if_named(model, replacements)
    onednn.use(model)
    found = blocks.find(model)
    inside = {weight for block in found.values() for weight in block.parameters()}
    for name, weight in model.named_parameters():
        if weight not in inside:
            weight.data = _placed(name, weight, replacements, where)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(where.device)
    for name, block in found.items():
        streamed = StreamedBlock(
            block, name, replacements, replace(where, device=blocks_on or where.device)
        )
        resident_bytes -= where.dtype.itemsize * sum(one.numel() for one in block.parameters())
        model.set_submodule(name, streamed.load() if resident_bytes >= 0 else streamed)
    return model


def for_many_passes(folder: Path, where: Placement) -> PreTrainedModel:
    """Returns the checkpoint's model, streamed only as far as it does not fit."""
    return stream_what_does_not_fit(loading.load_mapped(folder), {}, where)


def stream_what_does_not_fit(
    model: PreTrainedModel, replacements: Replacements, where: Placement
) -> PreTrainedModel:
    """Returns `stream` of the model, with as many resident blocks as there is room for."""
    if where.device.type == "cuda":
        room = int(GPU_RESIDENT_SHARE * torch.cuda.mem_get_info()[0])
    else:
        room = HOST_RESIDENT_BYTES
        devices.keep_freed_memory()
    return stream(model, replacements, where, room)


def run_on(
    device: torch.device, block: Callable[..., Any], hidden: Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    """Calls a block that is on `device`, for a model whose other parts may be elsewhere."""
    move = partial(map_tensors, partial(devices.moved, device=device))
    for key, value in kwargs.items():
        if isinstance(value, MutableMapping):  # Blocks may fill it for each other, so it must stay.
            value.update(move(dict(value)))
        else:
            kwargs[key] = move(value)
    output = block(move(hidden), *move(args), **kwargs)
    return map_tensors(lambda tensor: tensor.to(hidden.device), output)


def copy_of(block: nn.Module, device: torch.device) -> nn.Module:
    """Returns a copy of a block on `device`, whether it is streamed or not."""
    if isinstance(block, StreamedBlock):
        return block.load(device)
    return copy.deepcopy(block).to(device)


def _placed(name: str, stored: Tensor, replacements: Replacements, where: Placement) -> Tensor:
    weight = replacements[name]() if name in replacements else stored.data
    return devices.moved(weight, where.device).to(where.dtype)  # It crosses in its narrow dtype.
