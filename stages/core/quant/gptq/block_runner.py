"""Runs a copy of one block as far as a given layer, without repeating the work before it."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from stages.core.model import blocks, devices, forward, onednn, streaming, structure, wrappers
from stages.core.model.experts import Experts
from stages.core.model.spilling import Spill

CACHE_BYTES = 2**30  # of single layers' outputs on a CPU; beyond it they are computed again


@dataclass(frozen=True)
class LayerGroup:
    """Linear layers that read the same input, or all those of a branch's experts."""

    layers: list[str]
    branch: str  # the block's child that holds them: the attention, or the MLP
    ends_branch: bool
    adds_to_stream: bool  # its one layer's output is added to the residual stream
    routed: bool = False
    gain: float = 1.0  # by which the block multiplies each branch's output as it adds it


class _ReachedError(Exception):
    """Cuts a forward pass short."""


class BlockRunner:
    """A copy of one block, and its inputs: one [batch, length, width] for each batch."""

    def __init__(self, block: blocks.Block, inputs: list[Tensor], spill: Spill) -> None:
        self.module = streaming.copy_of(block.module, spill.device)
        self._keep, self._use = spill.keep, spill.use  # `use` copies, as a block may add in place.
        self._device = spill.device
        self._calls, self._trial, self._inputs = block.calls, block.trial, inputs
        branches = [n for n, m in self.module.named_children() if blocks.linear_layers(m)]
        self._finished: list[dict[str, Any]] = [{} for _ in inputs]  # the branches' outputs
        self._batch = 0
        self._last_branch: str | None = None
        self._layer_outputs: dict[tuple[str, int], Tensor] = {}
        self._narrowed: dict[str, Tensor] = {}
        self._caching_layers = self._is_last_pass = False
        inner = [name for name in structure.dense(self.module) if "." in name]
        arounds = {name: partial(self._cached_linear, name) for name in inner}
        arounds |= {name: partial(self._cached_branch, name) for name in branches}
        self._wrapped = ExitStack()
        self._wrapped.enter_context(wrappers.wrapping(self.module, arounds))

    def __len__(self) -> int:
        return len(self._inputs)

    def _cached_branch(
        self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        finished = self._finished[self._batch]
        if name not in finished:
            output = forward(*args, **kwargs)
            # Gemma 4's router is a branch of its own, which gives its choices last.
            is_choice = isinstance(output, tuple) and getattr(output[-1], "dtype", 0) == torch.long
            if self._is_last_pass or is_choice:
                return output
            if isinstance(output, tuple):  # Attention weights are large, and nothing reads them.
                output = (output[0], *[None] * (len(output) - 1))
            finished[name] = wrappers.map_tensors(self._keep, output)
        if name == self._last_branch:
            raise _ReachedError
        return wrappers.map_tensors(self._use, finished[name])

    def _cached_linear(self, name: str, layer: nn.Linear, given: Tensor) -> Tensor:
        """A branch that is cut short will run again, and need its first layers' outputs again."""
        output = self._layer_outputs.pop((name, self._batch), None)
        output = self._linear(name, layer, given) if output is None else output
        cached = self._layer_outputs.values()
        if self._caching_layers and sum(kept.nbytes for kept in cached) < CACHE_BYTES:
            self._layer_outputs[name, self._batch] = output.clone()
        return output

    def _linear(self, name: str, layer: nn.Linear, given: Tensor) -> Tensor:
        """Under `devices.autocast`, each weight is narrowed only once."""
        if type(layer) not in (nn.Linear, onednn.Linear) or not torch.is_autocast_enabled(
            given.device.type
        ):
            return torch.as_tensor(layer(given))
        if name not in self._narrowed:
            self._narrowed[name] = devices.autocast_weight(layer.weight)
        return nn.functional.linear(given, self._narrowed[name], layer.bias)

    def set_weight(self, layer: str, weight: Tensor) -> None:
        """Replaces the weight of the linear layer of that name."""
        self.module.get_parameter(f"{layer}.weight").copy_(weight)
        self._narrowed.pop(layer, None)

    def output(self, batch: int) -> Tensor:
        """Returns the block's output for the batch of that number."""
        self._batch = batch
        return self._calls[batch](self.module, self._use(self._inputs[batch]))

    def outputs(self) -> list[Tensor]:
        """Returns the block's outputs, and drops its branches'. Only `close` may follow."""
        self._is_last_pass, outputs = True, []
        for stack in structure.expert_stacks(self.module).values():
            stack.lay_out(devices.autocast_dtype(self._device))
        for batch, finished in enumerate(self._finished):
            with devices.autocast(self._device):
                outputs.append(self._keep(narrowed(self.output(batch), self._device)))
            finished.clear()
        return outputs

    def input_of(self, group: LayerGroup, batch: int, *, final: bool) -> Tensor:
        """Returns the group's input, [positions, width].

        If the group's weights are `final`, the output of a branch that it ends is kept.
        """
        seen = []
        self._last_branch = group.branch if final and group.ends_branch else None
        self._caching_layers = group.ends_branch and not final and self._device.type == "cpu"

        def see(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            seen.append(args[0])
            if self._last_branch is None:
                raise _ReachedError

        layer = self.module.get_submodule(group.layers[0])
        with layer.register_forward_pre_hook(see), suppress(_ReachedError):
            self.output(batch)
        self._last_branch, self._caching_layers = None, False
        return seen[0].flatten(0, -2)

    def experts(self, group: LayerGroup) -> Experts:
        """Returns the module that holds a routed group."""
        module = self.module.get_submodule(group.layers[0].rsplit(".", 2)[0])
        return cast(Experts, module.wrapped if isinstance(module, wrappers.Wrapper) else module)

    def routing(self, group: LayerGroup, batch: int) -> tuple[Tensor, ...]:
        """Returns what the group's experts are given: tokens, their choices and their shares."""
        seen = []

        def see(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            seen.append(args)
            raise _ReachedError

        with self.experts(group).register_forward_pre_hook(see), suppress(_ReachedError):
            self.output(batch)
        return seen[0]

    def stream_before(self, group: LayerGroup, batch: int) -> Tensor:
        """Returns the residual stream that the group's branch adds to, after `input_of`."""
        earlier = [out for name, out in self._finished[batch].items() if name != group.branch]
        added = (group.gain * self._use(blocks.hidden_states_of(out)) for out in earlier)
        return sum(added, self._use(self._inputs[batch])).flatten(0, -2)

    def branch_output(self, group: LayerGroup, batch: int) -> Tensor:
        """Returns what the group's one layer has multiplied out, after a `final` `input_of`."""
        output = self._use(blocks.hidden_states_of(self._finished[batch][group.branch]))
        bias: Any = self.module.get_submodule(group.layers[0]).bias
        return (output if bias is None else output.sub_(bias)).view(-1, output.shape[-1])

    def close(self) -> None:
        """Frees the copy now. Its wrappers would otherwise hold it in a cycle."""
        self._wrapped.close()
        del self.module, self._finished, self._inputs, self._narrowed

    def groups(self) -> list[LayerGroup]:
        """Returns the block's linear layers in the order of use, as seen on a few tokens."""
        seen: dict[str, tuple[Tensor | None, Tensor]] = {}

        def see(name: str, given: Tensor | None, output: Tensor) -> None:
            seen.setdefault(name, (given, output.clone()))

        experts = structure.routed(self.module)
        (call, hidden), self._batch = self._trial, 0
        with blocks.forward_hooks(blocks.linear_layers(self.module), see):
            output = call(self.module, self._use(hidden))
        self._finished[0].clear()
        by_branch: dict[str, dict[int, list[str]]] = {}
        for name, (given, _) in seen.items():
            by_input = by_branch.setdefault(name.partition(".")[0], {})
            if name not in experts:
                by_input.setdefault(id(given), []).append(name)
        last = {branch: [*groups.values()][-1] for branch, groups in by_branch.items() if groups}
        added = [seen[layers[-1]][1] for layers in last.values()]
        gain = 0.0 if experts else _gain(added, self._use(hidden), output)

        ordered = []
        for branch, groups in by_branch.items():
            # Experts come first: a later layer's inputs are taken with them already rounded.
            if routed := [name for name in experts if name.startswith(f"{branch}.")]:
                ordered.append(LayerGroup(routed, branch, False, False, routed=True))
            for layers in groups.values():
                ends = layers == last[branch] and not routed
                ordered.append(LayerGroup(layers, branch, ends, ends and bool(gain), gain=gain))
        return ordered


def narrowed(hidden: Tensor, device: torch.device) -> Tensor:
    """Returns hidden states as they are kept: for a GPU in 16 bits, as a runtime has them there."""
    return hidden.to(devices.autocast_dtype(device)) if device.type == "cuda" else hidden


def _gain(added: list[Tensor], given: Tensor, output: Tensor) -> float:
    """Returns the factor with which all of `added` turn `given` into `output`, or else 0."""
    if not added or any(part.shape != output.shape for part in added):
        return 0.0
    total = torch.stack(added).sum(0)
    fitted = float((total * (output - given)).sum() / total.square().sum())
    for gain in (1.0, fitted):
        if forward.relative_error(given + gain * total, output) < 1e-5:
            return gain
    return 0.0
