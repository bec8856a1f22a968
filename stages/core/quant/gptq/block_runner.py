"""Runs a copy of one block as far as a given layer, without repeating the work before it."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from stages.core.model import blocks, forward, streaming, wrappers
from stages.core.model.spilling import Spill

CACHE_BYTES = 2**30  # for outputs of single layers; beyond it they are computed again


@dataclass(frozen=True)
class LayerGroup:
    """Linear layers that read the same input."""

    layers: list[str]
    branch: str  # the block's child that holds them: the attention, or the MLP
    ends_branch: bool
    adds_to_stream: bool  # its one layer's output is added to the residual stream as it is


class _ReachedError(Exception):
    """Cuts a forward pass short."""


class BlockRunner:
    """A copy of one block, and its inputs: one [batch, length, width] for each batch."""

    def __init__(
        self, block: blocks.Block, inputs: list[Tensor], spill: Spill | None = None
    ) -> None:
        self.module = streaming.copy_of(block.module, spill.device if spill else inputs[0].device)
        self._keep = spill.keep if spill else Tensor.detach
        self._use = spill.use if spill else Tensor.clone  # A copy, since a block may add in place.
        self._calls, self._inputs = block.calls, inputs
        branches = [n for n, m in self.module.named_children() if blocks.linear_layers(m)]
        self._finished: list[dict[str, Any]] = [{} for _ in inputs]  # the branches' outputs
        self._batch = 0
        self._last_branch: str | None = None
        self._layer_outputs: dict[tuple[str, int], Tensor] = {}
        self._caching_layers = False
        inner = [name for name in blocks.linear_layers(self.module) if "." in name]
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
            if isinstance(output, tuple):  # Attention weights are large, and nothing reads them.
                output = (output[0], *[None] * (len(output) - 1))
            finished[name] = wrappers.map_tensors(self._keep, output)
        if name == self._last_branch:
            raise _ReachedError
        return wrappers.map_tensors(self._use, finished[name])

    def _cached_linear(
        self, name: str, forward: Callable[[Tensor], Tensor], given: Tensor
    ) -> Tensor:
        """A branch that is cut short will run again, and need its first layers' outputs again."""
        output = self._layer_outputs.pop((name, self._batch), None)
        output = forward(given) if output is None else output
        if (
            self._caching_layers
            and sum(one.nbytes for one in self._layer_outputs.values()) < CACHE_BYTES
        ):
            self._layer_outputs[name, self._batch] = output.clone()
        return output

    def output(self, batch: int) -> Tensor:
        """Returns the block's output for the batch of that number."""
        self._batch = batch
        return self._calls[batch](self.module, self._use(self._inputs[batch]))

    def input_of(self, group: LayerGroup, batch: int, *, final: bool) -> Tensor:
        """Returns the group's input, [positions, width].

        If the group's weights are `final`, the output of a branch that it ends is kept.
        """
        seen = []
        self._last_branch = group.branch if final and group.ends_branch else None
        self._caching_layers = group.ends_branch and not final

        def see(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            seen.append(args[0])
            if self._last_branch is None:
                raise _ReachedError

        layer = self.module.get_submodule(group.layers[0])
        with layer.register_forward_pre_hook(see), suppress(_ReachedError):
            self.output(batch)
        self._last_branch, self._caching_layers = None, False
        return seen[0].flatten(0, -2)

    def stream_before(self, group: LayerGroup, batch: int) -> Tensor:
        """Returns the residual stream that the group's branch adds to, after `input_of`."""
        earlier = [out for name, out in self._finished[batch].items() if name != group.branch]
        added = (self._use(blocks.hidden_states_of(one)) for one in earlier)
        return sum(added, self._use(self._inputs[batch])).flatten(0, -2)

    def close(self) -> None:
        """Frees the copy now. Its wrappers would otherwise hold it in a cycle."""
        self._wrapped.close()
        del self.module, self._finished, self._inputs

    def groups(self) -> list[LayerGroup]:
        """Returns the block's linear layers in the order of use, as seen on the first batch."""
        seen: dict[str, tuple[Tensor | None, Tensor]] = {}

        def see(name: str, given: Tensor | None, output: Tensor) -> None:
            seen.setdefault(name, (given, output.clone()))

        with blocks.forward_hooks(blocks.linear_layers(self.module), see):
            output = self.output(0)
        self._finished[0].clear()
        by_input: dict[tuple[str, int], list[str]] = {}
        for name, (given, _) in seen.items():
            by_input.setdefault((name.partition(".")[0], id(given)), []).append(name)
        last = {branch: layers for (branch, _), layers in by_input.items()}
        added = [seen[layers[-1]][1] for layers in last.values()]
        plain_sum = all(one.shape == output.shape for one in added) and (
            forward.relative_error(sum(added, self._use(self._inputs[0])), output) < 1e-5
        )
        return [
            LayerGroup(layers, branch, ends := layers == last[branch], ends and plain_sum)
            for (branch, _), layers in by_input.items()
        ]
