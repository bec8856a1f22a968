"""What is tuned with the codes frozen: each group's scale, and the model's vectors.

Both are tuned as the logarithm of a factor on their starting value, so a rate is a relative change
and carries over between models. No rounding lies in the way, so the gradients are exact.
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
            n: t.map(ranks.rows) for n, t in start.tensors.items() if layouts.is_tuned(t.scheme)
        }
        self._levels: dict[str, Tensor] = {}  # [rows, groups, group size], as multiples of a scale
        starts = {}
        for name, tensor in self._tensors.items():
            unscaled = replace(tensor, scales=torch.ones_like(tensor.scales)).dequantize()
            self._levels[name] = unscaled.view(*tensor.scales.shape, -1).to(device, torch.int8)
            starts[name] = tensor.scales
        body, tunable = set(model.base_model.parameters()), structure.tunable(model)
        for name, weight in model.named_parameters():
            if weight.ndim == 1 and weight in body and name in tunable:
                starts[name] = ranks.rows(weight.data)
        self._starts = {name: value.to(device, torch.float32) for name, value in starts.items()}
        self._logs = {n: nn.Parameter(torch.zeros_like(value)) for n, value in self._starts.items()}
        self._vectors = [name for name in starts if name not in self._tensors]
        self.names = list(starts)

    def weights(self) -> Iterator[Named]:
        return ((name, self.weight(name)) for name in self.names)

    def weight(self, name: str) -> Tensor:
        if name not in self._levels:
            return self._value(name)
        return (self._levels[name] * self._value(name)[..., None]).flatten(-2)

    def backpropagate(self, gradients: Iterable[Named]) -> None:
        for name, gradient in gradients:
            if (levels := self._levels.get(name)) is not None:
                gradient = gradient.float().view_as(levels).mul_(levels).sum(-1)
            found, log = gradient * self._value(name), self._logs[name]
            log.grad = found if log.grad is None else found.add_(log.grad)

    def parameter_groups(self, lr: float, scale_lr: float) -> list[dict[str, Any]]:
        return [
            {"params": [self._logs[name] for name in names], "lr": rate, "weight_decay": 0.0}
            for names, rate in [(self._vectors, lr), (list(self._tensors), scale_lr)]
        ]

    def state(self) -> QuantizedModel:
        return QuantizedModel(
            {n: replace(t, scales=self._value(n).cpu()) for n, t in self._tensors.items()},
            {name: self._value(name).cpu() for name in self._vectors},
        )

    def _value(self, name: str) -> Tensor:
        return self._starts[name] * self._logs[name].exp()
