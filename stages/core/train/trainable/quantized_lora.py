"""What is tuned through the rounding: the adapters and ranges of NNCF's `FQ(W + B·A)`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from stages.core.distributed.ranks import Ranks, Shared
from stages.core.quant import fq_lora
from stages.core.quant.fq_lora import Quantizer
from stages.core.quant.fq_state import State
from stages.core.quant.tensor import QuantizedTensor, as_float
from stages.core.train.learner import Named


class QuantizedLora:
    """The `Parametrization` for the adapters' phase. `matrices` are the frozen W."""

    def __init__(
        self,
        tuned: dict[str, Quantizer],
        matrices: Mapping[str, Tensor | QuantizedTensor],
        range_sizes: dict[str, float],
        ranks: Ranks,
    ) -> None:
        self.names = list(tuned)
        self._quantizers = tuned
        self._matrices = matrices
        self._range_sizes = range_sizes
        self._a = Shared([one.lora_A for one in tuned.values()], ranks)

    def weights(self) -> Iterator[Named]:
        self._a.gather()
        return ((name, self.weight(name)) for name in self.names)

    def weight(self, name: str) -> Tensor:
        """Returns one of the `weights`."""
        return fq_lora.quantize(self._quantizers[name], as_float(self._matrices[name]))

    def backpropagate(self, gradients: Iterable[Named]) -> None:
        for name, gradient in gradients:
            matrix = as_float(self._matrices[name])
            fq_lora.backpropagate(self._quantizers[name], matrix, gradient, accumulate=True)
        self._a.scatter_gradients()

    def parameter_groups(self, lr: float, scale_lr: float) -> list[dict[str, Any]]:
        adapters = [*self._a.parts, *(one.lora_B for one in self._quantizers.values())]
        ranges = fq_lora.range_groups(self._quantizers, self._range_sizes, scale_lr)
        return [{"params": adapters, "lr": lr}, *ranges]

    def state(self) -> State:
        """Returns an empty state: all is in the quantizers, which the student keeps."""
        return State({}, {})
