"""Puts a model on its device: whole, or sharded over the ranks block by block with FSDP2."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from stages.core.errors import UserError
from stages.core.model import blocks, streaming, wrappers
from stages.core.model.devices import Placement
from stages.core.model.ranks import Ranks, mesh

T = TypeVar("T")
_ROOT = "sharded_root"


class _Root(nn.Module):
    """FSDP gathers what lies outside the blocks for as long as this module's `forward` runs."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


def place(
    model: PreTrainedModel,
    where: Placement,
    ranks: Ranks,
    in_fp32: Sequence[nn.Module] = (),
    working_bytes: int | None = None,
) -> None:
    """Moves `model` from the host to `where`. If it is sharded, no device ever holds all of it.

    The modules `in_fp32` compute in that, whatever the rest does. Unsharded, it streams the frozen
    blocks that would not leave `working_bytes` free, if that is given.
    """
    in_fp32 = in_fp32 if where.dtype != torch.float32 else ()
    wide = {weight: weight.requires_grad for module in in_fp32 for weight in module.parameters()}
    streams = working_bytes is not None and not ranks.sharded
    for module in in_fp32:
        module.register_forward_pre_hook(lambda _, given: _cast(given, torch.float32))
        module.register_forward_hook(lambda _, __, output: _cast(output, where.dtype))
    for weight in model.parameters():  # Buffers keep their dtype: rotary frequencies need fp32.
        if weight in wide:
            weight.data = weight.data.to(torch.float32, copy=True)
        elif weight.is_floating_point() and (weight.requires_grad or not streams):
            weight.data = weight.data.to(where.dtype)
    if streams:
        for weight in wide:  # What requires a gradient keeps its dtype.
            weight.requires_grad_()
        streaming.place(model, {}, where, working_bytes)
        for weight, learns in wide.items():
            weight.requires_grad_(learns)
        return
    if not ranks.sharded:
        model.to(where.device)
        return
    if not (named := blocks.find_all(model)):
        raise UserError("the model has no blocks to shard. Set sharding to ddp.")
    root = vars(model)[_ROOT] = _Root(model)  # An attribute would make it its own child's child.
    for module in [*in_fp32, *named.values(), root]:  # What FSDP gathers at once has one dtype.
        fully_shard(module, mesh=mesh(where.device.type))


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return wrappers.map_tensors(
        lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, value
    )


def run(model: PreTrainedModel, function: Callable[..., T], *arguments: Any) -> T:
    """Returns `function(model, *arguments)`. All use of a model that may be sharded goes here."""
    work = partial(function, model, *arguments)
    if (root := vars(model).get(_ROOT)) is None:
        return work()
    result: T = root(work)
    if not torch.is_grad_enabled():  # Otherwise the backward pass does it.
        root.reshard()
    return result


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's shard of a weight or its gradient, in the same memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]
