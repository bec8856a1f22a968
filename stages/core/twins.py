"""Runs a copy of one block as far as a given layer, without repeating the work before it."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from stages.core import blocks, models

_SPARE_BYTES = 2**30  # for outputs of single layers; beyond it they are computed again


@dataclass(frozen=True)
class Group:
    """Linear layers that read the same input."""

    layers: list[str]
    branch: str  # the block's child that holds them: the attention, or the MLP
    ends_branch: bool
    adds_to_stream: bool  # its one layer's output is added to the residual stream as it is


class _ReachedError(Exception):
    """Cuts a forward pass short."""


class Twin:
    def __init__(self, block: blocks.Block, inputs: list[Tensor]) -> None:
        self.module = copy.deepcopy(block.module).to(inputs[0].device)
        self._calls, self._inputs = block.calls, inputs
        self._branches = {n: m for n, m in self.module.named_children() if blocks.linear_layers(m)}
        self._finished: list[dict[str, Any]] = [{} for _ in inputs]  # the branches' outputs
        self._batch = 0
        self._last_branch: str | None = None
        for name, branch in self._branches.items():
            branch.forward = partial(self._once, name, branch.forward)
        self._spare: dict[tuple[str, int], Tensor] = {}
        self._sparing = False
        self._inner = {n: m for n, m in blocks.linear_layers(self.module).items() if "." in n}
        for name, layer in self._inner.items():
            layer.forward = partial(self._spared, name, layer.forward)  # type: ignore[method-assign]

    def __len__(self) -> int:
        return len(self._inputs)

    def _once(self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        finished = self._finished[self._batch]
        if name not in finished:
            output = forward(*args, **kwargs)
            if isinstance(output, tuple):  # Attention weights are large, and nothing reads them.
                output = (output[0], *[None] * (len(output) - 1))
            finished[name] = output
        if name == self._last_branch:
            raise _ReachedError
        return tree_map_only(Tensor, torch.clone, finished[name])  # The block may add in place.

    def _spared(self, name: str, forward: Callable[[Tensor], Tensor], given: Tensor) -> Tensor:
        """A branch that is cut short will run again, and need its first layers' outputs again."""
        output = self._spare.pop((name, self._batch), None)
        output = forward(given) if output is None else output
        if self._sparing and sum(one.nbytes for one in self._spare.values()) < _SPARE_BYTES:
            self._spare[name, self._batch] = output.clone()
        return output

    def output(self, batch: int) -> Tensor:
        self._batch = batch
        return self._calls[batch](self.module, self._inputs[batch])

    def input_of(self, group: Group, batch: int, *, final: bool) -> Tensor:
        """[positions, width]. If the group's weights are `final`, a branch that it ends is kept."""
        seen = []
        self._last_branch = group.branch if final and group.ends_branch else None
        self._sparing = group.ends_branch and not final

        def see(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            seen.append(args[0])
            if self._last_branch is None:
                raise _ReachedError

        layer = self.module.get_submodule(group.layers[0])
        with layer.register_forward_pre_hook(see), suppress(_ReachedError):
            self.output(batch)
        self._last_branch, self._sparing = None, False
        return seen[0].flatten(0, -2)

    def stream_before(self, group: Group, batch: int) -> Tensor:
        """The residual stream that the group's branch adds to, once `input_of` has reached it."""
        earlier = [out for name, out in self._finished[batch].items() if name != group.branch]
        return sum(map(blocks.hidden_part, earlier), self._inputs[batch]).flatten(0, -2)

    def close(self) -> None:
        """Frees the copy now. Its patched modules would otherwise hold it in a cycle."""
        for patched in (self._branches | self._inner).values():
            del patched.forward

    def groups(self) -> list[Group]:
        """The block's linear layers in the order of use, as seen on the first batch."""
        seen: dict[str, tuple[Tensor | None, Tensor]] = {}

        def see(name: str, given: Tensor | None, output: Tensor) -> None:
            seen.setdefault(name, (given, output.clone()))

        with blocks.watching(blocks.linear_layers(self.module), see):
            output = self.output(0)
        self._finished[0].clear()
        by_input: dict[tuple[str, int], list[str]] = {}
        for name, (given, _) in seen.items():
            by_input.setdefault((name.partition(".")[0], id(given)), []).append(name)
        last = {branch: layers for (branch, _), layers in by_input.items()}
        added = [seen[layers[-1]][1] for layers in last.values()]
        plain_sum = all(one.shape == output.shape for one in added) and (
            models.relative_error(sum(added, self._inputs[0]), output) < 1e-5
        )
        return [
            Group(layers, branch, ends := layers == last[branch], ends and plain_sum)
            for (branch, _), layers in by_input.items()
        ]
