"""The optimizer of one phase of training: its rates, and its state as tensors."""

import torch
from torch import Tensor

from stages.core.model.ranks import Ranks
from stages.core.train.learner import Learner
from stages.core.train.settings import Finetune


def make_optimizer(student: Learner, settings: Finetune, lr: float) -> torch.optim.Optimizer:
    """Returns AdamW over the student's groups, each of which remembers its peak rate."""
    groups = [g | {"peak": g["lr"]} for g in student.parameter_groups(lr, settings.scale_lr)]
    return torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)


def set_rates(optimizer: torch.optim.Optimizer, factor: float) -> None:
    """Sets each group's rate to `factor` times its peak."""
    for group in optimizer.param_groups:
        group["lr"] = group["peak"] * factor


def trained(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Returns the optimizer's tensors, in a fixed order."""
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def reduce_and_clip(optimizer: torch.optim.Optimizer, max_norm: float, ranks: Ranks) -> Tensor:
    """Returns the norm of the whole batch's gradient, before clipping. 0 is no limit."""
    gradients = [tensor.grad for tensor in trained(optimizer) if tensor.grad is not None]
    if not ranks.sharded:  # FSDP has summed them in the backward passes.
        ranks.all_reduce_many(gradients)
    by_device: dict[torch.device, list[Tensor]] = {}  # What is streamed is tuned on the host.
    for gradient in filter(Tensor.numel, gradients):
        by_device.setdefault(gradient.device, []).append(gradient)
    device = trained(optimizer)[0].device
    norms = [torch.nn.utils.get_total_norm(g, foreach=True).to(device) for g in by_device.values()]
    norm: Tensor = torch.linalg.vector_norm(torch.stack(norms or [torch.zeros((), device=device)]))
    if ranks.sharded:
        norm = ranks.all_reduce(norm.square()).sqrt()
    for home, part in by_device.items() if max_norm else ():
        torch._foreach_mul_(part, (max_norm / (norm + 1e-6)).clamp(max=1.0).to(home))
    return norm


def snapshot(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Returns what is tuned and its moments, uncopied."""
    tensors: dict[str, Tensor] = {}
    for number, tensor in enumerate(trained(optimizer)):
        state = optimizer.state.get(tensor, {}) | {"value": tensor}
        tensors |= {f"{number}/{key}": part for key, part in state.items()}
    return tensors


@torch.no_grad()
def restore(optimizer: torch.optim.Optimizer, tensors: dict[str, Tensor]) -> None:
    """Takes the tensors out of the snapshot, so that they are not held twice."""
    for number, tensor in enumerate(trained(optimizer)):
        tensor.copy_(tensors.pop(f"{number}/value"))
    states: dict[int, dict[str, Tensor]] = {}
    for name in list(tensors):
        owner, _, key = name.partition("/")
        states.setdefault(int(owner), {})[key] = tensors.pop(name)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
