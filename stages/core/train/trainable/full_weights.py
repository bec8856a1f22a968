"""Float weights that are tuned as they are: all of a model's, or the adapters that it was given."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.model import devices, fsdp, streaming, structure
from stages.core.model.ranks import Ranks
from stages.core.quant.artifact import QuantizedModel
from stages.core.train import memory
from stages.core.train.learner import Learner, Named

_TUNED_BYTES = 18  # for each tuned number: its master, the two gradients and AdamW's moments


def of_all(model: PreTrainedModel, where: devices.Placement, ranks: Ranks) -> Learner:
    """Takes over `model`, and tunes every weight that an export can replace."""
    for name in structure.tunable(model) & dict(model.named_parameters()).keys():
        model.get_parameter(name).requires_grad_()
    # Tuning moves the norms by less than a step of bf16.
    return learner(model, where, ranks, in_fp32=list(structure.norms(model).values()))


def learner(
    model: PreTrainedModel,
    where: devices.Placement,
    ranks: Ranks,
    in_fp32: Sequence[nn.Module] = (),
    working_bytes: int | None = None,
) -> Learner:
    """Takes over `model`, and tunes the weights that require gradients.

    With `working_bytes`, which a microbatch needs, the frozen blocks that do not fit are streamed.
    """
    starts = {name: ranks.rows(w.data) for name, w in model.named_parameters() if w.requires_grad}
    if working_bytes is not None:
        working_bytes += _TUNED_BYTES * sum(start.numel() for start in starts.values())
        working_bytes += memory.tuned_head_bytes(model)
        working_bytes = streaming.working_set(model, where, working_bytes)
    fsdp.place(model, where, ranks, in_fp32, working_bytes)
    masters: dict[str, Tensor] = {}
    for name in list(starts):
        start, placed = starts.pop(name), fsdp.local(model.get_parameter(name))
        shared = placed.dtype == torch.float32  # The model's copy then serves as the master.
        masters[name] = nn.Parameter(
            placed if shared else start.to(where.device, torch.float32, copy=True)
        )
    return Learner(model, FullWeights(masters), ranks)


class FullWeights:
    """The `Parametrization` whose tuned tensors are fp32 master weights."""

    def __init__(self, masters: dict[str, Tensor]) -> None:
        self.masters = masters

    def weights(self) -> Iterator[Named]:
        return iter(self.masters.items())

    def backpropagate(self, gradients: Iterable[Named]) -> None:
        for name, gradient in gradients:
            self.masters[name].grad = gradient.float()

    def parameter_groups(self, lr: float, scale_lr: float) -> list[dict[str, Any]]:
        weights = self.masters.values()
        return [
            {"params": [w for w in weights if w.ndim > 1], "lr": lr},
            {"params": [w for w in weights if w.ndim == 1], "lr": lr, "weight_decay": 0.0},
        ]

    def state(self) -> QuantizedModel:
        return QuantizedModel(weights={n: w.to("cpu", copy=True) for n, w in self.masters.items()})
