"""What is tuned once the 4-bit codes are frozen: each group's step, and the model's vectors.

Both are tuned as the logarithm of a factor on their starting value, so a rate is a relative change
and carries over between models. No rounding lies in the way, so the gradients are exact.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stages.core.quant import fq_lora, grids
from stages.core.quant.artifact import Compressed, State
from stages.core.quant.grids import Grid, Rounded
from stages.core.train.learner import Named


class FrozenCodes:
    def __init__(
        self, compressed: Compressed, matrices: dict[str, Tensor], vectors: dict[str, Tensor]
    ) -> None:
        """Freezes what the quantizers make of `matrices`, which it empties to free them."""
        self._compressed = compressed
        self._vectors = vectors
        self._rounded = {
            name: fq_lora.rounded(compressed.quantizers[name], matrices.pop(name))
            for name in list(matrices)
        }
        steps = {name: rounded.grid.step for name, rounded in self._rounded.items()}
        self._logs = {
            name: nn.Parameter(torch.zeros_like(start)) for name, start in (steps | vectors).items()
        }

    def weights(self) -> Iterator[Named]:
        return ((name, self._weight(name)) for name in self._logs)

    def _weight(self, name: str) -> Tensor:
        if name in self._vectors:
            return self._vectors[name] * self._logs[name].exp()
        start = self._rounded[name]
        return (start.codes * self._step(name)).view(start.shape)

    def backpropagate(self, gradients: Iterable[Named]) -> None:
        for name, gradient in gradients:
            if name in self._vectors:
                found = gradient * self._weight(name)
            else:
                codes, step = self._rounded[name].codes, self._step(name)
                found = gradient.float().view_as(codes).mul_(codes).sum_to_size(step.shape) * step
            self._logs[name].grad = found

    def parameter_groups(self, lr: float, scale_lr: float) -> list[dict[str, Any]]:
        return [
            {"params": [self._logs[name] for name in names], "lr": rate, "weight_decay": 0.0}
            for names, rate in [(list(self._vectors), lr), (list(self._rounded), scale_lr)]
        ]

    def state(self) -> State:
        """Weights on their levels and adapters at 0, which NNCF rounds to the same codes."""
        weights = {name: self._weight(name).cpu() for name in self._vectors}
        for name, start in self._rounded.items():
            grid = Grid(grids.storable(self._step(name)), start.grid.low)
            fq_lora.set_grid(self._compressed.quantizers[name], grid)
            weights[name] = Rounded(start.codes, grid, start.shape).stored_weight().cpu()
        return State({}, weights)

    def _step(self, name: str) -> Tensor:
        return self._rounded[name].grid.step * self._logs[name].exp()
