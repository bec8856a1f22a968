"""Gives each expert of a stack its own linear layers, so that all other code sees only matrices.

The layers' weights are views of the stacks, or maps of the checkpoint's files.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_UP, DOWN = "gate_up_proj", "down_proj"
_KEY = re.compile(r"(.+?\.\d+\.)(?:\w+\.)?experts\.(\d+)\.(\w+)\.weight")  # in a checkpoint
_SPELLINGS = [("gate_proj", "up_proj", DOWN), ("w1", "w3", "w2")]
Names = list[list[str]]  # for each expert, the weights whose rows make up its part of a stack
Apart = dict[str, list[list[Tensor]]]  # by a stack's name, those weights themselves


class Experts(nn.ModuleList):
    """Takes the place of `native`, which it keeps without its weights. Each is a gated MLP."""

    native: Any

    def __init__(self, native: nn.Module, experts: list[nn.Module]) -> None:
        super().__init__(experts)
        vars(self)["native"] = native  # An attribute would make it a child.
        for name, _ in list(native.named_parameters()):
            setattr(native, name, None)

    def gated(self, number: int, given: Tensor) -> Tensor:
        """Returns what one expert's last layer is given, for these tokens."""
        *ups, _ = self[number].children()
        return torch.as_tensor(self.native._apply_gate(torch.cat([up(given) for up in ups], -1)))

    def stacks(self) -> dict[str, Names]:
        """Returns the names within this module of what makes up each of the native weights."""
        ups = [name for name, _ in self[0].named_children() if name != DOWN]
        kinds = {"": "weight"} | (
            {"_bias": "bias"} if getattr(self.native, "has_bias", False) else {}
        )
        return {
            stack + suffix: [[f"{n}.{layer}.{kind}" for layer in layers] for n in range(len(self))]
            for stack, layers in ((_UP, ups), (DOWN, [DOWN]))
            for suffix, kind in kinds.items()
        }

    def forward(self, given: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Takes [tokens, width], and for each token its experts and their shares: [tokens, k]."""
        order = chosen.flatten().argsort(stable=True)
        counts = torch.bincount(chosen.flatten(), minlength=len(self)).tolist()
        outputs = []
        for number, rows in enumerate(given[order // chosen.shape[1]].split(counts)):
            # One with no token still gets a gradient, of 0, so that all ranks have the same ones.
            if len(rows) or torch.is_grad_enabled():
                outputs.append(self[number].get_submodule(DOWN)(self.gated(number, rows)))
        by_token = torch.cat(outputs)[order.argsort()].unflatten(0, chosen.shape)
        return torch.sum(by_token * shares[..., None], 1).to(given.dtype)


def split(model: nn.Module, apart: Apart | None = None) -> None:
    """Replaces each stack in `model`. `apart` has the weights of those that are only stand-ins."""
    for name, module in list(model.named_modules()):
        own = {key: w.data for key, w in module.named_parameters(recurse=False) if w.ndim == 3}
        if own.keys() == {_UP, DOWN} and hasattr(module, "_apply_gate"):
            # Only a transposed stack may interleave the gate's rows with the others.
            names = [_UP] if module.is_transposed else ["gate_proj", "up_proj"]
            matrices = (
                (apart or {}).get(f"{name}.{key}") or _unstacked(module, own[key], parts)
                for key, parts in ((_UP, len(names)), (DOWN, 1))
            )
            experts: list[nn.Module] = []
            for number, (ups, down) in enumerate(zip(*matrices, strict=True)):
                biases: list[Any] = [None] * (len(names) + 1)
                if module.has_bias:
                    up, last = (getattr(module, f"{key}_bias").data[number] for key in (_UP, DOWN))
                    biases = [*up.chunk(len(names)), last]
                layers = map(_linear, [*ups, *down], biases)
                experts.append(nn.ModuleDict(dict(zip([*names, DOWN], layers, strict=True))))
            model.set_submodule(name, Experts(module, experts))


def swap_for_stand_ins(stored: dict[str, Tensor], skeleton: nn.Module) -> Apart:
    """Puts stand-ins for the skeleton's stacks into `stored`. Returns what each stands for.

    Transformers would stack or realign the experts as it loads them, which takes the memory of
    nearly the whole model. Stand-ins take none, and `split` then puts in the mapped matrices.
    """
    keys: dict[str, dict[int, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for match in filter(None, map(_KEY.fullmatch, stored)):
        keys[match[1]][int(match[2])][match[3]] = match[0]
    apart = {}
    for name, module in skeleton.named_modules():
        if not isinstance(module, Experts):
            continue
        for key, names in module.stacks().items():
            if (stack := stored.get(f"{name}.{key}")) is not None and stack.ndim == 3:
                stored[f"{name}.{key}"] = stack.new_zeros(()).expand(stack.shape)
                apart[f"{name}.{key}"] = _unstacked(module.native, stack, len(names[0]))
        block = next((prefix for prefix in keys if name.startswith(prefix)), "")
        own = [keys[block][number] for number in range(len(module))]
        for *ups, down in _SPELLINGS:
            if all(expert.keys() == {*ups, down} for expert in own):
                for key, layers in {_UP: ups, DOWN: [down]}.items():
                    parts = [[stored.pop(expert[layer]) for layer in layers] for expert in own]
                    shape = len(parts), sum(map(len, parts[0])), parts[0][0].shape[1]
                    stored[f"{name}.{key}"] = parts[0][0].new_zeros(()).expand(shape)
                    apart[f"{name}.{key}"] = parts
    return apart


def _unstacked(native: Any, stack: Tensor, parts: int) -> list[list[Tensor]]:
    """Returns views of a stack: for each expert so many matrices, each [outputs, inputs]."""
    return [list(expert.chunk(parts)) for expert in (stack.mT if native.is_transposed else stack)]


def stacks(model: nn.Module) -> Iterator[tuple[str, Experts, str, Names]]:
    """Yields each stack's module with its name, the stack's name in it, and its weights' names."""
    for prefix, module in list(model.named_modules()):
        if isinstance(module, Experts):
            for key, names in module.stacks().items():
                yield prefix, module, key, [[f"{prefix}.{n}" for n in own] for own in names]


def join(model: nn.Module) -> None:
    """Undoes `split`, with copies of the present weights."""
    found = list(stacks(model))
    for _, module, key, names in found:
        stack = torch.stack(
            [torch.cat([model.get_parameter(n).data for n in own]) for own in names]
        )
        turned = stack.ndim == 3 and getattr(module.native, "is_transposed", False)
        setattr(module.native, key, nn.Parameter(stack.mT.contiguous() if turned else stack, False))
    for prefix, module, _, _ in found:
        model.set_submodule(prefix, module.native)


def _linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(1, 1, bias=False, device="meta")
    layer.out_features, layer.in_features = weight.shape
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer
