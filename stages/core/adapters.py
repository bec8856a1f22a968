"""What is tuned through the rounding: the adapters and ranges of NNCF's `FQ(W + B·A)`."""

from typing import Any

from torch import Tensor

from stages.core import quantizers
from stages.core.compressed import Compressed, State


class Adapters:
    def __init__(self, compressed: Compressed, matrices: dict[str, Tensor]) -> None:
        self._compressed = compressed
        self._matrices = matrices

    def names(self) -> list[str]:
        return list(self._matrices)

    def weight(self, name: str) -> Tensor:
        return quantizers.quantize(self._compressed.quantizers[name], self._matrices[name])

    def backpropagate(self, name: str, gradient: Tensor) -> None:
        quantizers.backpropagate(self._compressed.quantizers[name], self._matrices[name], gradient)

    def parameter_groups(self, lr: float, scale_lr: float) -> list[dict[str, Any]]:
        """Adapters first. Each layer's ranges then move at `scale_lr` times their mean size."""
        trained = [self._compressed.quantizers[name] for name in self._matrices]
        adapters = [getattr(one, key) for one in trained for key in quantizers.ADAPTERS]
        return [{"params": adapters, "lr": lr}] + [
            {
                "params": list(quantizers.ranges(one).values()),
                "lr": scale_lr * quantizers.mean_range(one),
                "weight_decay": 0.0,
            }
            for one in trained
        ]

    def state(self) -> State:
        return self._compressed.state()
