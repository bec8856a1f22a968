"""A learner that runs on a quantized model's weights."""

from collections.abc import Collection
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.model import blocks, devices, fsdp, streaming, structure
from stages.core.model.ranks import ALONE, Ranks
from stages.core.quant import layouts
from stages.core.quant.artifact import QuantizedModel
from stages.core.train.learner import Learner, Parametrization
from stages.core.train.on_the_fly import MakingForward

# Bytes for each element while a weight is made in fp32, or its gradient is taken.
_MAKING_BYTES = 12
_TUNED_SCALE_BYTES = 16  # its logarithm, the gradient and AdamW's two moments


class ByName(Parametrization, Protocol):
    """A `Parametrization` that can make one weight at a time."""

    names: list[str]  # of the weights that it makes

    def weight(self, name: str, dtype: torch.dtype) -> Tensor:
        """Returns one of the `weights`, on the device."""


class Student(Learner):
    """The weights that are not tuned stay as the quantized model has them."""

    def __init__(
        self,
        model: PreTrainedModel,
        start: QuantizedModel,
        tuned: ByName,
        where: devices.Placement = devices.CPU,
        ranks: Ranks = ALONE,
        on_the_fly: bool = False,
        working_bytes: int | None = None,
        streamed: Collection[str] = (),
    ) -> None:
        """Takes over `model`, which is on the host and has the float weights of `start`.

        If it starts `on_the_fly`, unsharded, the blocks' codes stay packed, and `set_on_the_fly`
        says whether their weights are kept too. The codes of the `streamed` wait on the host.
        Float weights are streamed if they would not leave `working_bytes` free.
        """
        self._by_name, self._where, self._made = tuned, where, set(tuned.names)
        self._input_scales = {n: scale.to(where.device) for n, scale in start.input_scales.items()}
        self._codes = {n: t for n, t in start.tensors.items() if n not in self._made}
        norms = list(structure.norms(model).values())  # Tuning moves them by less than bf16's step.
        by_block = _by_block(model, start) if on_the_fly and not ranks.sharded else {}
        self._transient = {n: model.get_parameter(n) for names in by_block.values() for n in names}
        self.on_the_fly = bool(self._transient)
        for name, weight in model.named_parameters():
            if name in self._transient:
                size = weight.numel() * where.dtype.itemsize
                self.keeping_bytes += size * (1 + (name in self._made))
                weight.data = weight.data.new_empty(0, dtype=where.dtype)
            elif name in self._made:  # `refresh` fills it.
                weight.data = weight.data.new_empty(weight.shape, dtype=where.dtype)
            elif name in self._codes:
                weight.data = self._make(name).cpu()
                del self._codes[name]
            weight.requires_grad_(name in self._made or name in self._transient)
        named = {weight: name for name, weight in self._transient.items()}
        for block, names in by_block.items():
            block.forward = MakingForward(block, named, self._made, self._make, self._take)
            self.making_bytes = max(self.making_bytes, _making_bytes(start, names, where))
        for name in self._codes.keys() - streamed:
            self._codes[name] = self._codes[name].map(lambda part: part.to(where.device))
        fsdp.place(model, where, ranks, norms, working_bytes)
        for name, weight in self._transient.items():  # Until now it kept them from being stacked.
            weight.requires_grad_(name in self._made)
        super().__init__(model, tuned, ranks, self._input_scales)
        self.grids = start.schemes()

    @torch.no_grad()
    def set_on_the_fly(self, on_the_fly: bool) -> None:
        """Lets go of the blocks' dequantized weights, or makes and keeps them."""
        if on_the_fly != self.on_the_fly:
            for name, weight in self._transient.items():
                weight.data = weight.data.new_empty(0) if on_the_fly else self._make(name)
            self.on_the_fly = on_the_fly

    @torch.no_grad()
    def refresh(self) -> None:
        """Writes the present weights into the model, but for those that are made on the fly."""
        if not self._transient:
            return super().refresh()
        for name in self._by_name.names:
            if name not in self._transient:
                weight = self.model.get_parameter(name)
                weight.copy_(self._make(name, weight.dtype))
            elif not self.on_the_fly:
                self._transient[name].data = self._make(name)

    def _make(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self._where.dtype
        unscaled = torch.float32 if name in self._input_scales else dtype
        if name in self._made:
            weight = self._by_name.weight(name, unscaled)
        else:
            codes = self._codes[name].map(partial(devices.moved, device=self._where.device))
            weight = codes.dequantized_as(unscaled)
        return self._scaled(name, weight).to(dtype)

    def _take(self, name: str, gradient: Tensor) -> None:
        with devices.tensor_cores():
            self.tuned.backpropagate([(name, self._scaled(name, gradient))])


def streamed_codes(
    model: PreTrainedModel,
    start: QuantizedModel,
    where: devices.Placement,
    ranks: Ranks,
    working_bytes: int,
) -> set[str]:
    """Returns the weights whose codes and tuned scales would not leave `working_bytes` free."""
    if ranks.sharded or where.device.type == "cpu":
        return set()

    def held_bytes(name: str) -> int:
        tensor = start.tensors[name]
        packed: int = sum(part.nbytes for part in tensor.parts(name).values())
        return packed + int(_TUNED_SCALE_BYTES * tensor.shape.numel() // tensor.scheme.block)

    by_block = list(_by_block(model, start).values())
    inside = {name for names in by_block for name in names}
    unpacked = sum(w.numel() for name, w in model.named_parameters() if name not in inside)
    making = max((_making_bytes(start, names, where) for names in by_block), default=0)
    room = streaming.usable_bytes(where) - working_bytes - making - unpacked * where.dtype.itemsize
    for name in layouts.with_tuned_scales(start.schemes()) - inside:  # with gradients in fp32
        room -= held_bytes(name) + _MAKING_BYTES * start.tensors[name].shape.numel()
    resident = streaming.resident_count([sum(map(held_bytes, names)) for names in by_block], room)
    return {name for names in by_block[ranks.least(resident)[0] :] for name in names}


def _by_block(model: nn.Module, start: QuantizedModel) -> dict[nn.Module, list[str]]:
    """Returns the names of each block's quantized weights."""
    return {
        block: [name for name, _ in block.named_parameters(prefix) if name in start.tensors]
        for prefix, block in blocks.find_all(model).items()
    }


def _making_bytes(start: QuantizedModel, names: list[str], where: devices.Placement) -> int:
    sizes = [int(start.tensors[name].shape.numel()) for name in names]
    return sum(sizes) * where.dtype.itemsize + max(sizes, default=0) * _MAKING_BYTES
