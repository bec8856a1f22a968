"""Weights that are tuned as they are, through their quantizers where they have one."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stages.core.distributed import fsdp
from stages.core.quant import fq_lora
from stages.core.quant.fq_lora import Quantizer
from stages.core.quant.fq_state import State
from stages.core.train.learner import Named


def master_weight(source: Tensor, device: torch.device, twin: Tensor | None) -> nn.Parameter:
    """Returns `source` in fp32. If `twin`, the model's copy, is fp32 too, they share memory."""
    if twin is not None and twin.dtype == torch.float32:
        return nn.Parameter(fsdp.local(twin))
    return nn.Parameter(source.to(device, torch.float32, copy=True))


class FullWeights:
    """The `Parametrization` whose tuned tensors are fp32 master weights, and 4-bit ranges."""

    def __init__(
        self,
        masters: dict[str, Tensor],
        through: dict[str, Quantizer],
        range_sizes: dict[str, float],
    ) -> None:
        self._masters = masters
        self._quantizers = through
        self._range_sizes = range_sizes
        self._four_bit = {name: one for name, one in through.items() if one.num_bits == 4}
        for quantizer in through.values():
            for key in fq_lora.ADAPTERS:
                getattr(quantizer, key).requires_grad_(False)

    def weights(self) -> Iterator[Named]:
        for name, weight in self._masters.items():
            quantizer = self._quantizers.get(name)
            yield name, weight if quantizer is None else fq_lora.quantize(quantizer, weight)

    def backpropagate(self, gradients: Iterable[Named]) -> None:
        """Passes the gradient straight through 8-bit quantizers, whose ranges stay as they are."""
        for name, gradient in gradients:
            weight = self._masters[name]
            if name in self._four_bit:
                gradient = fq_lora.backpropagate(self._four_bit[name], weight, gradient)
            weight.grad = gradient.float()

    def parameter_groups(self, lr: float, scale_lr: float) -> list[dict[str, Any]]:
        weights = self._masters.values()
        return [
            {"params": [one for one in weights if one.ndim > 1], "lr": lr},
            {"params": [one for one in weights if one.ndim == 1], "lr": lr, "weight_decay": 0.0},
            *fq_lora.range_groups(self._four_bit, self._range_sizes, scale_lr),
        ]

    def state(self) -> State:
        masters = self._masters.items()
        return State({}, {name: one.detach().to("cpu", copy=True) for name, one in masters})
