"""Makes a block's quantized weights only while the block runs, instead of keeping them.

With gradient checkpointing, the dequantized weights and their gradients then exist for one block at
a time. The price is that each microbatch quantizes twice and backpropagates once.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from stages.core.model import blocks
from stages.core.model.wrappers import Wrapper

Make = Callable[[str], Tensor]  # a weight's name to its present value
Take = Callable[[str, Tensor], None]  # is given a weight's name and a gradient of it


def install(model: nn.Module, names: Collection[str], make: Make, take: Take) -> None:
    """Has the model's blocks ask `make` for the named weights, and give `take` their gradients."""

    def around(prefix: str, keys: list[str], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        anchor = torch.zeros((), requires_grad=True)  # It puts the weights into autograd's graph.
        weights = {key: _Made.apply(anchor, f"{prefix}.{key}", make, take) for key in keys}
        return functional_call(block, weights, args, kwargs)

    for prefix, block in blocks.find_all(model).items():
        keys = [key for key, _ in block.named_parameters() if f"{prefix}.{key}" in names]
        model.set_submodule(prefix, Wrapper(block, partial(around, prefix, keys)))


class _Made(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, name: str, make: Make, take: Take) -> Tensor:
        ctx.take = partial(take, name)
        return make(name)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        ctx.take(gradients[0].contiguous())
        return (None,) * 4
