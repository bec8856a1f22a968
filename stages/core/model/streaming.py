"""Puts a mapped model on its device, with the blocks that do not fit brought there at each use.

`place` is for many passes. `stream` is for one, and keeps nothing of a block once it has run.
"""

import copy
import itertools
import tempfile
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.model import blocks, devices, loading, onednn, residence, spilling
from stages.core.model.devices import CPU, Placement
from stages.core.model.wrappers import Wrapper, map_tensors

Replacements = residence.Replacements
Changes = Callable[[PreTrainedModel], Replacements]  # gives those of a newly loaded model

ALL = 2**62  # bytes: every block is resident
# Of the free memory. The allocator wastes some on a GPU, and a host has other processes.
_USABLE = {"cuda": 0.97, "cpu": 0.5}
# Batches make do with a small share of the memory if that lets every block stay. Otherwise they
# get a large one, since each pass then pays for the same copies, whatever its size.
_SMALL_SHARE, _LARGE_SHARE = 1 / 8, 1 / 3


def place(
    model: PreTrainedModel,
    replacements: Replacements,
    where: Placement,
    working_bytes: int | None = None,
    scratch: Path | None = None,
) -> PreTrainedModel:
    """Makes a mapped model compute on `where`, and returns it.

    As many blocks stay on the device as leave `working_bytes` free, by default `working_set`.
    Each replacement is computed once. If the host has no room for those of the streamed blocks,
    they are kept in nameless files in `scratch`, by default the folder of temporary files.
    A parameter that requires a gradient always stays, in its own dtype.
    On a GPU, experts that are frozen linear layers are stacked, and so lose their own names.
    """
    loading.untie_if_named(model, replacements)
    onednn.use(model)
    if where.device.type == "cpu":
        devices.keep_freed_memory()
    working_bytes = working_set(model, where) if working_bytes is None else working_bytes
    named = blocks.find(model)
    sizes = [residence.placed_bytes(residence.movable(block), where) for block in named.values()]
    staying = residence.placed_bytes(model.parameters(), where) - sum(sizes)
    resident = resident_count(sizes, usable_bytes(where) - working_bytes - staying)

    outside = _outside(model, named)
    residence.compute(outside, replacements, where)
    for weight in outside.values():
        residence.make_resident(weight, where)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(where.device)
    host = spilling.Spill(scratch or Path(tempfile.gettempdir()), CPU.device)
    # The streamed ones are first, so that replacements have the device's memory to compute in.
    for number, (name, block) in reversed(list(enumerate(named.items()))):
        residence.place_block(block, name, replacements, where, None if number < resident else host)
    return model


def resident_count(sizes: Sequence[int], room: int) -> int:
    """Returns how many blocks of these sizes, from the first, stay in `room` bytes."""
    if sum(sizes) <= max(room, 0):
        return len(sizes)
    room -= max(sizes) * 3 // 2  # A streamed block needs room too, and more if it is widened there.
    resident = sum(total <= room for total in itertools.accumulate(sizes))
    print(f"{resident} of {len(sizes)} blocks stay in memory, and the others are streamed")
    return resident


def working_set(model: nn.Module, where: Placement, least_bytes: int = 0) -> int:
    """Returns the memory to leave for batches that size themselves, and need `least_bytes`."""
    usable = usable_bytes(where)
    small, large = (max(least_bytes, int(s * usable)) for s in (_SMALL_SHARE, _LARGE_SHARE))
    return small if residence.placed_bytes(model.parameters(), where) + small <= usable else large


def fits(model: nn.Module, where: Placement) -> bool:
    """Whether `place` would by default keep every block on the device."""
    room = usable_bytes(where) - working_set(model, where)
    return residence.placed_bytes(model.parameters(), where) <= room


def is_streamed(model: nn.Module) -> bool:
    """Whether any of its blocks is brought to the device at each use."""
    return any(
        isinstance(block, StreamedBlock) or isinstance(block.forward, residence.StreamedForward)
        for block in blocks.find(model).values()
    )


def _outside(model: nn.Module, named: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    inside = {weight for block in named.values() for weight in block.parameters()}
    return {name: weight for name, weight in model.named_parameters() if weight not in inside}


def usable_bytes(where: Placement) -> int:
    """Returns how much of the free memory may be planned with."""
    return int(_USABLE[where.device.type] * devices.free_bytes(where.device))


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
            weight = weight.clone() if weight.data_ptr() == stored.data_ptr() else weight
            copies[id(stored)] = nn.Parameter(weight, requires_grad=False)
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
    named = blocks.find(model)
    for name, weight in _outside(model, named).items():
        weight.data = _placed(name, weight, replacements, where)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(where.device)
    for name, block in named.items():
        streamed = StreamedBlock(
            block, name, replacements, replace(where, device=blocks_on or where.device)
        )
        resident_bytes -= where.dtype.itemsize * sum(w.numel() for w in block.parameters())
        model.set_submodule(name, streamed.load() if resident_bytes >= 0 else streamed)
    return model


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
