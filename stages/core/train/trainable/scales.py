"""What is tuned with the codes frozen: each block's scale, and the model's vectors.

Both are tuned as the logarithm of a factor on their starting value, so a rate is a relative change
and carries over between models. The model sees them as the export will store them, and the gradient
passes straight through that rounding. The codes stay packed, on any grid.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.model import devices, structure
from stages.core.model.ranks import Ranks
from stages.core.quant import layouts
from stages.core.quant.artifact import QuantizedModel
from stages.core.train.learner import Named

_SCALES = "/tuned_scales"


class FrozenCodes:
    """The `Parametrization` for the phase with frozen codes."""

    def __init__(
        self,
        model: PreTrainedModel,
        start: QuantizedModel,
        device: torch.device,
        ranks: Ranks,
        streamed: Collection[str] = (),
        vector_dtype: torch.dtype = torch.float32,
    ) -> None:
        """`model` has the float weights of `start`. What is `streamed` is tuned on the host.

        The export will hold the norms and biases in `vector_dtype`.
        """
        self._device, coarse = device, layouts.with_tuned_scales(start.schemes())
        self._vector_dtype = vector_dtype
        self._tensors = {n: t.map(ranks.rows) for n, t in start.tensors.items() if n in coarse}
        self._logs: dict[str, Tensor] = {}
        for name, tensor in self._tensors.items():
            home = devices.CPU.device if name in streamed else device
            self._tensors[name] = tensor.map(partial(Tensor.to, device=home))
            shape = tensor.shape[0], tensor.shape[1] // tensor.scheme.block
            self._logs[name] = nn.Parameter(torch.zeros(shape, device=home))
        self._vectors = {}
        body, tunable = set(model.base_model.parameters()), structure.tunable(model)
        for name, weight in model.named_parameters():
            if weight.ndim == 1 and weight in body and name in tunable:
                self._vectors[name] = ranks.rows(weight.data).to(device, torch.float32, copy=True)
                self._logs[name] = nn.Parameter(torch.zeros_like(self._vectors[name]))
        self.names = list(self._logs)

    def weights(self) -> Iterator[Named]:
        return ((name, self.weight(name, torch.float32)) for name in self.names)

    def weight(self, name: str, dtype: torch.dtype) -> Tensor:
        if name in self._vectors:
            return (self._vectors[name] * self._logs[name].exp()).to(self._vector_dtype).to(dtype)
        tensor = self._tensors[name].map(partial(devices.moved, device=self._device))
        scales = _grown(tensor, devices.moved(self._logs[name].detach(), self._device))
        weight: Tensor = replace(tensor, scales=scales).dequantized_as(dtype)
        return weight

    def backpropagate(self, gradients: Iterable[Named]) -> None:
        """A matrix is multiplied in the dtype of its gradient, and summed in fp32."""
        for name, gradient in gradients:
            log, dtype = self._logs[name], gradient.dtype if gradient.ndim > 1 else torch.float32
            products = self.weight(name, dtype).mul_(gradient).view(*log.shape, -1)
            slope = products.sum(-1, dtype=torch.float32).to(log.device)
            log.grad = slope if log.grad is None else slope.add_(log.grad)

    def parameter_groups(self, lr: float, scale_lr: float) -> list[dict[str, Any]]:
        return [
            {"params": list(logs), "lr": rate, "weight_decay": 0.0}
            for names, rate in [(self._vectors, lr), (self._tensors, scale_lr)]
            for _, logs in groupby(map(self._logs.__getitem__, names), lambda log: log.device)
        ]

    def state(self) -> QuantizedModel:
        """It has no codes, so that a checkpoint is small. `with_codes` completes it."""
        scales = {
            name + _SCALES: _grown(tensor, self._logs[name].detach()).cpu()
            for name, tensor in self._tensors.items()
        }
        vectors = {name: self.weight(name, torch.float32).cpu() for name in self._vectors}
        return QuantizedModel(weights=scales | vectors)


def with_codes(state: QuantizedModel, start: QuantizedModel) -> QuantizedModel:
    """Returns what a state of `FrozenCodes` changes in the model from which it started."""
    vectors = dict(state.weights)
    tensors = {
        name: replace(tensor, scales=vectors.pop(name + _SCALES))
        for name, tensor in start.tensors.items()
        if name + _SCALES in vectors
    }
    return QuantizedModel(tensors, vectors)


def _grown(weight: Any, logs: Tensor) -> Tensor:
    """A block may have several scales, such as a step and a base, which grow together."""
    scales = weight.scales.float().view(*logs.shape, -1) * logs.exp()[..., None]
    stored: Tensor = weight.scheme.stored_scales(scales.flatten(1))
    return stored
