"""What is tuned with the codes frozen: each block's scale, and the model's vectors.

Both are tuned as the logarithm of a factor on their starting value, so a rate is a relative change
and carries over between models. No rounding lies in the way, so the gradients are exact. The codes
stay packed, on any grid.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.model import structure
from stages.core.model.ranks import Ranks
from stages.core.quant import layouts
from stages.core.quant.artifact import QuantizedModel
from stages.core.train.learner import Named


class FrozenCodes:
    """The `Parametrization` for the phase with frozen codes."""

    def __init__(
        self, model: PreTrainedModel, start: QuantizedModel, device: torch.device, ranks: Ranks
    ) -> None:
        """`model` has the float weights of `start`."""
        self._tensors = {
            name: tensor.map(lambda part: ranks.rows(part).to(device))
            for name, tensor in start.tensors.items()
            if layouts.is_tuned(tensor.scheme)
        }
        self._vectors = {}
        body, tunable = set(model.base_model.parameters()), structure.tunable(model)
        for name, weight in model.named_parameters():
            if weight.ndim == 1 and weight in body and name in tunable:
                self._vectors[name] = ranks.rows(weight.data).to(device, torch.float32, copy=True)
        shapes = {
            name: (tensor.shape[0], tensor.shape[1] // tensor.scheme.block)
            for name, tensor in self._tensors.items()
        } | {name: vector.shape for name, vector in self._vectors.items()}
        self._logs = {n: nn.Parameter(torch.zeros(s, device=device)) for n, s in shapes.items()}
        self.names = list(shapes)

    def weights(self) -> Iterator[Named]:
        return ((name, self.weight(name)) for name in self.names)

    def weight(self, name: str) -> Tensor:
        if name in self._vectors:
            return self._vectors[name] * self._logs[name].exp()
        weight: Tensor = self._rescaled(name).dequantize()
        return weight

    def backpropagate(self, gradients: Iterable[Named]) -> None:
        for name, gradient in gradients:
            log = self._logs[name]
            slope = self.weight(name).mul_(gradient).view(*log.shape, -1).sum(-1)
            log.grad = slope if log.grad is None else slope.add_(log.grad)

    def parameter_groups(self, lr: float, scale_lr: float) -> list[dict[str, Any]]:
        return [
            {"params": [self._logs[name] for name in names], "lr": rate, "weight_decay": 0.0}
            for names, rate in [(self._vectors, lr), (self._tensors, scale_lr)]
        ]

    def state(self) -> QuantizedModel:
        return QuantizedModel(
            {name: self._rescaled(name).map(Tensor.cpu) for name in self._tensors},
            {name: self.weight(name).cpu() for name in self._vectors},
        )

    def _rescaled(self, name: str) -> Any:
        """A block may have several scales, such as a step and a base, which grow together."""
        tensor, factors = self._tensors[name], self._logs[name].detach().exp()
        scales = tensor.scales.view(*factors.shape, -1) * factors[..., None]
        return replace(tensor, scales=scales.flatten(1))
