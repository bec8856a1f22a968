"""What is tuned through the rounding: the adapters and ranges of NNCF's `FQ(W + B·A)`."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from stages.core.distributed.ranks import Ranks, Shared
from stages.core.quant import fq_lora
from stages.core.quant.artifact import State
from stages.core.quant.fq_lora import Quantizer
from stages.core.train.learner import Named


class QuantizedLora:
    def __init__(
        self,
        tuned: dict[str, Quantizer],
        matrices: dict[str, Tensor],
        range_sizes: dict[str, float],
        ranks: Ranks,
    ) -> None:
        self._quantizers = tuned
        self._matrices = matrices
        self._range_sizes = range_sizes
        self._a = Shared([one.lora_A for one in tuned.values()], ranks)

    def weights(self) -> Iterator[Named]:
        self._a.gather()
        for name, quantizer in self._quantizers.items():
            yield name, fq_lora.quantize(quantizer, self._matrices[name])

    def backpropagate(self, gradients: Iterable[Named]) -> None:
        for name, gradient in gradients:
            fq_lora.backpropagate(self._quantizers[name], self._matrices[name], gradient)
        self._a.scatter_gradients()

    def parameter_groups(self, lr: float, scale_lr: float) -> list[dict[str, Any]]:
        adapters = [*self._a.parts, *(one.lora_B for one in self._quantizers.values())]
        ranges = fq_lora.range_groups(self._quantizers, self._range_sizes, scale_lr)
        return [{"params": adapters, "lr": lr}, *ranges]

    def state(self) -> State:
        """All of it is in the quantizers, which the student keeps."""
        return State({}, {})
