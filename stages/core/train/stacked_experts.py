"""Joins a layer's quantized experts by their rows, so that they are made and multiplied at once.

The rest of the trainer then sees a few tall matrices, where there were hundreds of small ones.
"""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from stages.core.model import experts, residence
from stages.core.quant import grid
from stages.core.quant.artifact import QuantizedModel

Members = dict[str, list[str]]  # by a stack's name, the names of the weights in it


class Stacked(nn.Module):
    """Takes the place of `experts.Experts`. Each of its layers has the rows of all of them."""

    def __init__(self, apart: experts.Experts) -> None:
        super().__init__()
        self._count, self._gate = len(apart), apart.native._apply_gate
        self._roundings = apart.roundings
        for key, layer in apart[0].named_children():
            rows, columns = layer.get_parameter("weight").shape
            stack = nn.Linear(columns, self._count * rows, bias=False, device="meta")
            stack.weight = nn.Parameter(torch.zeros(()).expand(stack.weight.shape), False)
            self.add_module(key, stack)

    def forward(self, given: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        numbers, order = chosen.flatten().sort(stable=True)
        everyone = torch.arange(self._count, device=given.device)
        ends = torch.searchsorted(numbers, everyone, right=True, out_int32=True)

        def product(rows: Tensor, layer: Any) -> Tensor:
            matrices = layer.weight.unflatten(0, (self._count, -1))
            return nn.functional.grouped_mm(rows.to(matrices.dtype), matrices.mT, offs=ends)

        def rounded(rows: Tensor, stack: str) -> Tensor:
            return self._roundings[stack](rows) if stack in self._roundings else rows

        (*ups, down), rows = self.children(), rounded(given, experts.UP)[order // chosen.shape[1]]
        gated = self._gate(torch.cat([product(rows, up) for up in ups], -1))
        outputs = product(rounded(gated, experts.DOWN), down)
        by_token = outputs[order.argsort()].unflatten(0, chosen.shape)
        return torch.sum(by_token * shares[..., None], 1).to(given.dtype)


def stack(model: nn.Module, codes: QuantizedModel) -> tuple[QuantizedModel, Members]:
    """Stacks in `model` the experts that allow it. Returns the codes under the new names."""
    tensors, members = dict(codes.tensors), Members()
    for prefix, module in list(model.named_modules()):
        if not isinstance(module, experts.Experts):
            continue
        stacks = {
            f"{prefix}.{key}": [f"{prefix}.{number}.{key}" for number in range(len(module))]
            for key, _ in module[0].named_parameters()
        }
        if all(_are_alike(names, codes) for names in stacks.values()):
            model.set_submodule(prefix, Stacked(module))
            tensors |= {n: grid.joined([*map(tensors.pop, names)]) for n, names in stacks.items()}
            members |= stacks
    return QuantizedModel(tensors, codes.weights, codes.input_scales), members


def unstack(codes: QuantizedModel, members: Mapping[str, list[str]]) -> QuantizedModel:
    """Returns the codes with each expert under its own name again."""
    tensors = {}
    for stack_name, tensor in codes.tensors.items():
        names = members.get(stack_name, [stack_name])
        rows = tensor.shape[0] // len(names)
        for number, name in enumerate(names):
            part = tensor.map(itemgetter(slice(number * rows, (number + 1) * rows)))
            tensors[name] = part.map(torch.clone) if len(names) > 1 else part
    return QuantizedModel(tensors, codes.weights, codes.input_scales)


def _are_alike(names: list[str], codes: QuantizedModel) -> bool:
    if any(name not in codes.tensors or name in codes.input_scales for name in names):
        return False
    is_aligned = not any(n % residence.GROUPED_ALIGNMENT for n in codes.tensors[names[0]].shape)
    return is_aligned and len({codes.tensors[name].scheme for name in names}) == 1
