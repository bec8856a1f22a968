"""A plain Transformers model, and what is tuned behind its weights.

The weights change only when the optimizer steps, so they are computed per step, not per microbatch:

1. `refresh` writes them into the model, with no gradient.
2. Microbatches run through the model, and sum their gradients on those weights.
3. `backpropagate` sends each sum back to what is tuned, and frees it.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from stages.core.errors import UserError
from stages.core.model import blocks, fsdp, onednn, residence
from stages.core.model.ranks import Ranks
from stages.core.model.wrappers import Wrapper
from stages.core.quant.artifact import QuantizedModel

Named = tuple[str, Tensor]  # a weight's name in the model, and this rank's rows of a tensor


class Parametrization(Protocol):
    """What is tuned. It is fp32, and each rank has its own rows of it and of the state."""

    def weights(self) -> Iterator[Named]:
        """Yields the model's weights that follow from what is tuned."""

    def backpropagate(self, gradients: Iterable[Named]) -> None:
        """Turns the gradients of those weights into gradients of what is tuned."""

    def parameter_groups(self, lr: float, scale_lr: float) -> list[dict[str, Any]]:
        """Returns the optimizer's groups, each with its peak rate."""

    def state(self) -> QuantizedModel:
        """Returns a copy of what tuning changes in the model, on the host."""


class Learner:
    """A model and its `Parametrization`."""

    on_the_fly = False  # whether its blocks make their weights as they run
    keeping_bytes = 0  # what those weights and their gradients take otherwise; 0 if there are none
    making_bytes = 0  # what making those of one block takes

    def __init__(
        self,
        model: PreTrainedModel,
        tuned: Parametrization,
        ranks: Ranks,
        input_scales: dict[str, Tensor] | None = None,
    ) -> None:
        """`model` is in its place, and the weights that `tuned` makes require gradients."""
        onednn.use(model)
        self.model = model
        self.ranks = ranks
        self.tuned = tuned
        self.grids: dict[str, Any] = {}  # of its quantized weights
        self._input_scales = input_scales or {}
        self._is_checkpointed = False
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        """Writes the present weights into the model."""
        for name, weight in self.tuned.weights():
            rows = fsdp.local(self.model.get_parameter(name))
            rows.copy_(self._scaled(name, weight))

    @torch.no_grad()
    def backpropagate(self) -> None:
        """Moves the gradients from the model's weights to what is tuned."""
        self.tuned.backpropagate(self._gradients())

    def _gradients(self) -> Iterator[Named]:
        for name, weight in self.model.named_parameters():
            gradient, weight.grad = weight.grad, None
            if gradient is not None:
                yield name, self._scaled(name, fsdp.local(gradient))

    def _scaled(self, name: str, weight: Tensor) -> Tensor:
        """Folds in any factor on the layer's inputs, which then needs no hook."""
        return weight * self._input_scales[name] if name in self._input_scales else weight

    def parameter_groups(self, lr: float, scale_lr: float) -> list[dict[str, Any]]:
        """Returns the optimizer's groups."""
        return self.tuned.parameter_groups(lr, scale_lr)

    @torch.no_grad()
    def state(self) -> QuantizedModel:
        """Returns the tuned state. Its vectors are as validation saw them, in the model's dtype."""
        state = self.tuned.state()
        for name, weight in state.weights.items():
            if weight.ndim == 1:
                state.weights[name] = weight.to(self.model.get_parameter(name).dtype).float()
        return state

    def set_on_the_fly(self, on_the_fly: bool) -> None:
        """Has an effect only on a learner with `keeping_bytes`."""

    def clear_gradients(self) -> None:
        """Forgets the gradients of a step that has failed."""
        self.model.zero_grad()
        for group in self.parameter_groups(0, 0):
            for tensor in group["params"]:
                tensor.grad = None

    def enable_gradient_checkpointing(self) -> None:
        """Makes each block recompute its activations in the backward pass.

        Transformers' own switch works only in training mode, which would turn dropout on.
        """
        if self._is_checkpointed:
            return
        if not (named := blocks.find_all(self.model)):
            raise UserError(
                "the model has no blocks to checkpoint. Set gradient_checkpointing to false."
            )
        self._is_checkpointed = True
        for name in named:
            block = self.model.get_submodule(name)  # with any wrapper that it has already
            if not isinstance(named[name].forward, residence.StreamedForward):  # That does it too.
                recomputing = Wrapper(block, partial(checkpoint, use_reentrant=False))
                self.model.set_submodule(name, recomputing)
