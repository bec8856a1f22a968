"""A learner that runs on a quantized model's weights."""

from typing import Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel

from stages.core.model import blocks, devices, fsdp, structure
from stages.core.model.ranks import ALONE, Ranks
from stages.core.quant.artifact import QuantizedModel
from stages.core.train.learner import Learner, Parametrization
from stages.core.train.on_the_fly import install


class ByName(Parametrization, Protocol):
    """A `Parametrization` that can make one weight at a time."""

    names: list[str]  # of the weights that it makes

    def weight(self, name: str) -> Tensor:
        """Returns one of the `weights`."""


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
    ) -> None:
        """Takes over `model`, which is on the host and has the float weights of `start`.

        `on_the_fly` saves the memory of the blocks' dequantized weights, unless they are sharded.
        """
        made, stored = set(tuned.names), start.replacements()
        norms = list(structure.norms(model).values())
        in_blocks = tuple(f"{name}." for name in blocks.find_all(model))
        matrices = {name for name in made & start.tensors.keys() if name.startswith(in_blocks)}
        self._transient = matrices if on_the_fly and not ranks.sharded else set()
        for name, weight in model.named_parameters():
            if name in made:  # `refresh` fills it.
                shape = 0 if name in self._transient else weight.shape
                weight.data = weight.data.new_empty(shape, dtype=where.dtype)
            elif name in start.tensors:
                weight.data = stored[name]()
            weight.requires_grad_(name in made)
        fsdp.place(
            model, where, ranks, in_fp32=norms
        )  # Tuning moves them by less than bf16's step.
        self._by_name = tuned
        input_scales = {name: scale.to(where.device) for name, scale in start.input_scales.items()}
        super().__init__(model, tuned, ranks, input_scales)
        self.grids = start.schemes()
        if self._transient:
            install(model, self._transient, self._make, self._take)

    @torch.no_grad()
    def refresh(self) -> None:
        """Writes the present weights into the model, but for those that are made on the fly."""
        if not self._transient:
            return super().refresh()
        for name in self._by_name.names:
            if name not in self._transient:
                self.model.get_parameter(name).copy_(self._make(name))

    def _make(self, name: str) -> Tensor:
        return self._scaled(name, self._by_name.weight(name)).to(self.model.dtype)

    def _take(self, name: str, gradient: Tensor) -> None:
        with devices.tensor_cores():
            self.tuned.backpropagate([(name, self._scaled(name, gradient))])
