"""Gives each expert of a stack its own linear layers, so that all other code sees only matrices.

The layers' weights are views of the stacks, or maps of the checkpoint's files. A GPU still
multiplies all experts of a stack in one grouped product.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from stages.core.model import onednn

UP, DOWN = "gate_up_proj", "down_proj"
_KEY = re.compile(r"(.+?\.\d+\.)(?:\w+\.)?experts\.(\d+)\.(\w+)\.weight")  # in a checkpoint
_SPELLINGS = [("gate_proj", "up_proj", DOWN), ("w1", "w3", "w2")]
Names = list[list[str]]  # for each expert, the weights whose rows make up its part of a stack
Apart = dict[str, list[list[Tensor]]]  # by a stack's name, those weights themselves
# Is given `UP` or `DOWN`, that stack's inputs and outputs, and each expert's end among their rows.
Watcher = Callable[[str, Tensor, Tensor, Tensor], None]
_ALIGNMENT = 16  # bytes, of the rows in torch's grouped product


class Experts(nn.ModuleList):
    """Takes the place of `native`, which it keeps without its weights. Each is a gated MLP."""

    native: Any
    watcher: Watcher | None = None
    roundings: Mapping[str, Callable[[Tensor], Tensor]] = {}  # of the inputs of `UP` and `DOWN`

    def __init__(self, native: nn.Module, experts: list[nn.Module]) -> None:
        super().__init__(experts)
        vars(self)["native"] = native  # An attribute would make it a child.
        for name, _ in list(native.named_parameters()):
            setattr(native, name, None)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Hundreds of plain layers are built much faster than Python copies them."""
        twin = memo[id(self)] = object.__new__(type(self))
        for expert in self if self._is_plain() else ():
            for layer in expert.children():
                memo[id(layer)] = _shell(layer, copy.deepcopy(layer._parameters, memo), {})
            memo[id(expert)] = _shell(expert, {}, copy.deepcopy(expert._modules, memo))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Weights that have moved to a GPU are laid side by side, as their product needs them."""
        super()._apply(fn, recurse)
        if self._is_plain() and self._layers(DOWN)[0].weight.is_cuda:
            self.lay_out()
        return self

    @torch.no_grad()
    def lay_out(self, dtype: torch.dtype | None = None, stacks: Sequence[str] = (UP, DOWN)) -> None:
        """Makes the layers' weights views of stacks, so that `stacked` need not copy them."""
        for stack in stacks:
            layers, whole = self._layers(stack), self.stacked(stack)
            parts = whole.to(dtype or whole.dtype).flatten(0, 1).chunk(len(layers))
            for layer, part in zip(layers, parts, strict=True):
                layer.weight.data = part

    def stacked(self, stack: str, kind: str = "weight") -> Tensor:
        """Returns the weights of `UP` or `DOWN`, [experts, outputs, inputs], or their biases."""
        parts = [getattr(layer, kind) for layer in self._layers(stack)]
        return torch.unflatten(joined(parts), 0, (len(self), -1))

    def _layers(self, stack: str) -> list[Any]:
        return [
            layer
            for expert in self._modules.values()
            for name, layer in vars(expert)["_modules"].items()
            if (name == DOWN) == (stack == DOWN)
        ]

    def _is_plain(self) -> bool:
        """Whether each layer would do nothing but multiply: it is neither watched nor adapted."""
        return all(
            type(layer) in (nn.Linear, onednn.Linear)
            and not (layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))
            for layer in self._layers(UP) + self._layers(DOWN)
        )

    def gated(self, rows: Tensor, ends: Tensor) -> Tensor:
        """Returns what the last layers are given, for rows that are sorted by expert."""
        return torch.as_tensor(self.native._apply_gate(self._product(UP, rows, ends)))

    def _product(self, stack: str, rows: Tensor, ends: Tensor) -> Tensor:
        layers = self._layers(stack)
        rows = self.roundings[stack](rows) if stack in self.roundings else rows
        # NNCF finds the layers by their calls, and on a CPU a loop over them costs nothing more.
        if rows.is_cuda and not torch.overrides.has_torch_function_unary(rows) and self._is_plain():
            weights = self.stacked(stack)
            narrows = torch.is_autocast_enabled(rows.device.type)
            dtype = torch.get_autocast_dtype(rows.device.type) if narrows else weights.dtype
            outputs = grouped_product(rows.to(dtype), weights.to(dtype).mT, ends)
            if layers[0].bias is not None:
                outputs = outputs + self.stacked(stack, "bias").to(dtype)[owners(ends, len(rows))]
        else:
            count, parts = len(layers) // len(self), []
            for number, taken in enumerate(rows.tensor_split(ends[:-1].tolist())):
                # One with no token still gets a gradient, of 0, so that all ranks have the same.
                if len(taken) or torch.is_grad_enabled():
                    pieces = [layer(taken) for layer in layers[number * count :][:count]]
                    parts.append(torch.cat(pieces, -1) if count > 1 else pieces[0])
            outputs = torch.cat(parts)
        if self.watcher:
            self.watcher(stack, rows, outputs, ends)
        return outputs

    def stacks(self) -> dict[str, Names]:
        """Returns the names within this module of what makes up each of the native weights."""
        ups = [name for name, _ in self[0].named_children() if name != DOWN]
        kinds = {"": "weight"} | (
            {"_bias": "bias"} if getattr(self.native, "has_bias", False) else {}
        )
        return {
            stack + suffix: [[f"{n}.{layer}.{kind}" for layer in layers] for n in range(len(self))]
            for stack, layers in ((UP, ups), (DOWN, [DOWN]))
            for suffix, kind in kinds.items()
        }

    def forward(self, given: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Takes [tokens, width], and for each token its experts and their shares: [tokens, k]."""
        numbers, order = chosen.flatten().sort(stable=True)
        experts = torch.arange(len(self), device=chosen.device)
        ends = torch.searchsorted(numbers, experts, right=True, out_int32=True)
        outputs = self._product(DOWN, self.gated(given[order // chosen.shape[1]], ends), ends)
        by_token = outputs[order.argsort()].unflatten(0, chosen.shape)
        return torch.sum(by_token * shares[..., None], 1).to(given.dtype)


def grouped_product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiplies each expert's rows by its matrix. `ends`, in int32, is where its rows end."""
    if _is_aligned(rows, *matrices.shape[1:]):
        return nn.functional.grouped_mm(rows.contiguous(), matrices, offs=ends)
    parts = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([part @ matrix for part, matrix in zip(parts, matrices, strict=True)])


def grouped_moments(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Returns `leftᵀ · right` over each expert's rows: [experts, left's width, right's width]."""
    if _is_aligned(left, left.shape[1], right.shape[1]):
        moments = nn.functional.grouped_mm(left.contiguous().T, right.contiguous(), offs=ends)
        is_idle = ends.diff(prepend=ends.new_zeros(1)) == 0  # Their part may be left unwritten.
        return moments.masked_fill_(is_idle[:, None, None], 0)
    pairs = (rows.tensor_split(ends[:-1].tolist()) for rows in (left, right))
    return torch.stack([first.T @ second for first, second in zip(*pairs, strict=True)])


def owners(ends: Tensor, rows: int) -> Tensor:
    """Returns the expert of each row."""
    return torch.searchsorted(ends, torch.arange(rows, device=ends.device), right=True)


def _is_aligned(rows: Tensor, *widths: int) -> bool:
    return rows.is_cuda and not any(width * rows.itemsize % _ALIGNMENT for width in widths)


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Does as `torch.cat`, without a copy where they lie side by side and need no gradient."""
    first, start, size = parts[0], parts[0].data_ptr(), parts[0].nbytes
    fits = first.storage_offset() * first.itemsize + len(parts) * size
    is_view = fits <= first.untyped_storage().nbytes() and all(
        part.data_ptr() == start + number * size
        and part.is_contiguous()
        and not (part.requires_grad and torch.is_grad_enabled())
        for number, part in enumerate(parts)
    )
    shape = len(parts) * len(first), *first.shape[1:]
    return first.detach().as_strided(shape, first.stride()) if is_view else torch.cat(list(parts))


def _shell(module: nn.Module, parameters: dict[str, Any], children: dict[str, Any]) -> nn.Module:
    """Returns a module like this one, which has no hooks or buffers, with other contents."""
    twin = object.__new__(type(module))
    for key, value in vars(module).items():
        vars(twin)[key] = value.copy() if isinstance(value, dict | set) else value
    vars(twin).update(_parameters=parameters, _modules=children)
    return twin


def split(model: nn.Module, apart: Apart | None = None) -> None:
    """Replaces each stack in `model`. `apart` has the weights of those that are only stand-ins."""
    for name, module in list(model.named_modules()):
        weights = {key: w.data for key, w in module.named_parameters(recurse=False) if w.ndim == 3}
        if weights.keys() == {UP, DOWN} and hasattr(module, "_apply_gate"):
            # Only a transposed stack may interleave the gate's rows with the others.
            names = [UP] if module.is_transposed else ["gate_proj", "up_proj"]
            matrices = (
                (apart or {}).get(f"{name}.{key}") or _unstacked(module, weights[key], parts)
                for key, parts in ((UP, len(names)), (DOWN, 1))
            )
            experts: list[nn.Module] = []
            for number, (ups, down) in enumerate(zip(*matrices, strict=True)):
                biases: list[Any] = [None] * (len(names) + 1)
                if module.has_bias:
                    up, last = (getattr(module, f"{key}_bias").data[number] for key in (UP, DOWN))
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
                width = getattr(module[0], names[0][0].split(".")[1]).in_features
                if stack.shape[1 if module.native.is_transposed else 2] != width:
                    stack = stack.mT  # Qwen3-VL's files have them the other way round.
                stored[f"{name}.{key}"] = stack.new_zeros(()).expand(stack.shape)
                apart[f"{name}.{key}"] = _unstacked(module.native, stack, len(names[0]))
        block = next((prefix for prefix in keys if name.startswith(prefix)), "")
        by_expert = [keys[block][number] for number in range(len(module))]
        for *ups, down in _SPELLINGS:
            if all(expert.keys() == {*ups, down} for expert in by_expert):
                for key, layers in {UP: ups, DOWN: [down]}.items():
                    parts = [
                        [stored.pop(expert[layer]) for layer in layers] for expert in by_expert
                    ]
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
                yield prefix, module, key, [[f"{prefix}.{n}" for n in parts] for parts in names]


def join(model: nn.Module) -> None:
    """Undoes `split`, with copies of the present weights."""
    all_stacks = list(stacks(model))
    for _, module, key, names in all_stacks:
        stack = torch.stack(
            [torch.cat([model.get_parameter(n).data for n in parts]) for parts in names]
        )
        turned = stack.ndim == 3 and getattr(module.native, "is_transposed", False)
        setattr(module.native, key, nn.Parameter(stack.mT.contiguous() if turned else stack, False))
    for prefix, module, _, _ in all_stacks:
        model.set_submodule(prefix, module.native)


def _linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(1, 1, bias=False, device="meta")
    layer.out_features, layer.in_features = weight.shape
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer
