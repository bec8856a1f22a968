"""Makes a block's quantized weights only while the block runs, instead of keeping them.

With gradient checkpointing, the dequantized weights and their gradients then exist for one block at
a time. The price is that each microbatch makes them twice and backpropagates once.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

Make = Callable[[str], Tensor]  # a weight's name to its present value
Take = Callable[[str, Tensor], None]  # is given a weight's name and a gradient of it


class MakingForward:
    """A block's `forward`, during which weights from `make` stand in for its empty ones."""

    def __init__(
        self,
        block: nn.Module,
        names: Mapping[Tensor, str],
        learning: Collection[str],
        make: Make,
        take: Take,
    ) -> None:
        """`names` has the weights that may be empty. `take` gets the gradients of `learning`."""
        self._forward, self._learning, self._make, self._take = block.forward, learning, make, take
        self._slots = [
            (module, key, weight, names[weight])
            for module in block.modules()
            for key, weight in module.named_parameters(recurse=False)
            if weight in names
        ]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            for module, key, weight, name in self._slots:
                if not weight.numel():
                    module._parameters[key] = self._made(name)
            return self._forward(*args, **kwargs)
        finally:
            for module, key, weight, _ in self._slots:
                module._parameters[key] = weight

    def _made(self, name: str) -> Any:
        anchor = torch.zeros((), requires_grad=name in self._learning)  # for autograd's graph
        return _Made.apply(anchor, name, self._make, self._take)


class _Made(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, name: str, make: Make, take: Take) -> Tensor:
        ctx.name, ctx.take = name, take
        return make(name)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        ctx.take(ctx.name, gradients[0].contiguous())
        return (None,) * 4
