"""What is tuned once the 4-bit codes are frozen: each group's step, and the model's vectors.

Both are tuned as the logarithm of a factor on their starting value, so a rate is a relative change
and carries over between models. No rounding lies in the way, so the gradients are exact.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stages.core.quant import fq_lora, grids
from stages.core.quant.fq_state import Compressed, State
from stages.core.quant.grids import Grid
from stages.core.quant.tensor import as_float, from_grid
from stages.core.train.learner import Named


class FrozenCodes:
    """The `Parametrization` for the phase with frozen codes."""

    def __init__(
        self, compressed: Compressed, matrices: dict[str, Any], vectors: dict[str, Tensor]
    ) -> None:
        """Freezes what the quantizers make of `matrices`, which it empties to free them."""
        self._compressed = compressed
        self._vectors = vectors
        self._rounded = {
            name: fq_lora.rounded(compressed.quantizers[name], as_float(matrices.pop(name)))
            for name in list(matrices)
        }
        steps = {name: rounded.grid.step for name, rounded in self._rounded.items()}
        self._logs = {
            name: nn.Parameter(torch.zeros_like(start)) for name, start in (steps | vectors).items()
        }
        self.names = list(self._logs)

    def weights(self) -> Iterator[Named]:
        return ((name, self.weight(name)) for name in self._logs)

    def weight(self, name: str) -> Tensor:
        """Returns one of the `weights`."""
        if name in self._vectors:
            return self._vectors[name] * self._logs[name].exp()
        start = self._rounded[name]
        return (start.codes * self._step(name)).view(start.shape)

    def backpropagate(self, gradients: Iterable[Named]) -> None:
        for name, gradient in gradients:
            if name in self._vectors:
                found = gradient * self.weight(name)
            else:
                codes, step = self._rounded[name].codes, self._step(name)
                found = gradient.float().view_as(codes).mul_(codes).sum_to_size(step.shape) * step
            log = self._logs[name]
            log.grad = found if log.grad is None else found.add_(log.grad)

    def parameter_groups(self, lr: float, scale_lr: float) -> list[dict[str, Any]]:
        return [
            {"params": [self._logs[name] for name in names], "lr": rate, "weight_decay": 0.0}
            for names, rate in [(list(self._vectors), lr), (list(self._rounded), scale_lr)]
        ]

    def state(self) -> State:
        """Returns the vectors and the packed matrices, and sets the quantizers to their levels."""
        weights = {name: self.weight(name).cpu() for name in self._vectors}
        for name, start in self._rounded.items():
            grid = Grid(grids.storable(self._step(name)), start.grid.low)
            fq_lora.set_grid(self._compressed.quantizers[name], grid)
            rows, scheme = start.shape[0], self._compressed.layouts[name].scheme
            grid = Grid(grid.step.view(rows, -1, 1), grid.low.view(rows, -1, 1))
            packed = from_grid(start.codes.view(rows, -1, scheme.group_size), grid, scheme)
            weights |= packed.map(Tensor.cpu).parts(name)
        return State({}, weights)

    def _step(self, name: str) -> Tensor:
        return self._rounded[name].grid.step * self._logs[name].exp()
