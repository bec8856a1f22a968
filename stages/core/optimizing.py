"""The optimizer of one phase of training: its rates at each step, and its state as tensors."""

import math

import torch
from torch import Tensor

from stages.core.schema import Finetune
from stages.core.student import Student


def make_optimizer(student: Student, settings: Finetune, lr: float) -> torch.optim.Optimizer:
    groups = [g | {"peak": g["lr"]} for g in student.parameter_groups(lr, settings.scale_lr)]
    return torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)


def rate_factor(done: int, total: int, settings: Finetune) -> float:
    """The share of the full rates for the step after `done` steps. No step gets 0."""
    warmup = round(settings.warmup * total)
    if done < warmup:
        return (done + 1) / warmup
    progress = (done - warmup) / max(1, total - warmup)
    decays = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress}
    return decays.get(settings.schedule, 1.0)


def set_rates(optimizer: torch.optim.Optimizer, factor: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["peak"] * factor


def trained(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def snapshot(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """What is tuned, its moments, and the random state."""
    tensors = {"random/cpu": torch.get_rng_state()}
    if trained(optimizer)[0].is_cuda:
        tensors["random/cuda"] = torch.cuda.get_rng_state()
    for number, tensor in enumerate(trained(optimizer)):
        state = optimizer.state.get(tensor, {}) | {"value": tensor}
        tensors |= {f"{number}/{key}": one for key, one in state.items()}
    return tensors


@torch.no_grad()
def restore(optimizer: torch.optim.Optimizer, tensors: dict[str, Tensor]) -> None:
    """Takes the tensors out of the snapshot, so that they are not held twice."""
    torch.set_rng_state(tensors.pop("random/cpu"))
    if "random/cuda" in tensors:
        torch.cuda.set_rng_state(tensors.pop("random/cuda"))
    for number, tensor in enumerate(trained(optimizer)):
        tensor.copy_(tensors.pop(f"{number}/value"))
    states: dict[int, dict[str, Tensor]] = {}
    for name in list(tensors):
        owner, _, key = name.partition("/")
        states.setdefault(int(owner), {})[key] = tensors.pop(name)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
