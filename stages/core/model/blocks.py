"""A Transformers model taken apart, so that its blocks can be run one at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from stages.core.data.batches import Batch
from stages.core.errors import UserError
from stages.core.model import devices, forward, wrappers


@dataclass(frozen=True)
class Call:
    """What the model passes to a block beside the hidden states: masks, positions and so on."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, block: Callable[..., Any], hidden: Tensor) -> Tensor:
        args, kwargs = wrappers.map_tensors(
            lambda tensor: devices.moved(tensor, hidden.device), (self.args, self.kwargs)
        )
        return hidden_states_of(block(hidden, *args, **kwargs))


@dataclass(frozen=True)
class Block:
    """One transformer block, and how the model calls it."""

    name: str
    module: nn.Module
    calls: list[Call]  # one for each batch
    trial: tuple[Call, Tensor]  # a call and hidden states of only a few tokens


@dataclass(frozen=True)
class Stack:
    """A model as a chain of blocks, for some batches. Hidden states are [batch, length, width]."""

    blocks: list[Block]
    inputs: list[Tensor]  # of the first block, one for each batch
    finish: Callable[[int, Tensor], Tensor]  # a batch's number and last output, to `hidden_states`


def hidden_states_of(output: Any) -> Tensor:
    """Returns the hidden states of a module's output, which may be a tuple."""
    return torch.as_tensor(output[0] if isinstance(output, tuple | list) else output)


def find(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the model's transformer blocks by their names: its largest list of modules."""
    lists = [item for item in model.named_modules() if isinstance(item[1], nn.ModuleList)]
    if not lists:
        return {}
    prefix, modules = max(lists, key=lambda item: sum(p.numel() for p in item[1].parameters()))
    return {f"{prefix}.{index}": module for index, module in enumerate(modules)}


def find_all(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the blocks of every tower, such as a vision encoder's and a language model's."""
    found = {n: m for n, m in model.named_modules() if isinstance(m, GradientCheckpointingLayer)}
    return found or find(model)


def capture(
    model: PreTrainedModel, batches: list[Batch], keep: Callable[[Tensor], Tensor] = Tensor.detach
) -> Stack:
    """Runs only what lies outside the blocks, once it is seen that they form a plain chain.

    Returns the blocks with their calls, and the first block's inputs, as `keep` keeps them.
    """
    if not (found := find(model)):
        raise _refusal(model)
    modules = list(found.values())

    trial = probe(batches[0])
    outputs: list[Any] = []
    with modules[0].register_forward_hook(lambda _, __, output: outputs.append(output)):
        expected = forward.hidden_states(model, trial)
    extras = outputs[0][1:] if isinstance(outputs[0], tuple | list) else None

    def run(batch: Batch, last: Tensor | None = None) -> tuple[Tensor, list[Tensor], list[Call]]:
        seen, calls = [], []

        def record(_: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            seen.append(hidden_states)
            calls.append(Call(args, kwargs))
            given = hidden_states if last is None else last
            return given if extras is None else (given, *extras)

        with wrappers.wrapping(model, dict.fromkeys(found, record)):
            return forward.hidden_states(model, batch), seen, calls

    def through(hidden: Tensor, calls: list[Call], sharing: bool = False) -> Tensor:
        for module, call in zip(modules, calls, strict=False):
            output = module(hidden, *call.args, **call.kwargs) if sharing else call(module, hidden)
            hidden = hidden_states_of(output)
        return hidden

    _, (first, *_), calls = run(trial)
    try:
        hidden, sharing = through(first, calls), False
    except KeyError:
        # Later blocks read keys and values that earlier ones leave in a shared dictionary. One pass
        # fills that with the float model's, and each `Call` then works on a copy of it.
        hidden, sharing = through(first, calls, sharing=True), True
    if len(calls) != len(found) or forward.relative_error(run(trial, hidden)[0], expected) > 1e-3:
        raise _refusal(model)

    blocks = [Block(n, found[n], [], (call, first)) for n, call in zip(found, calls, strict=True)]
    inputs = []
    for batch in batches:
        _, seen, calls = run(batch)
        if sharing:
            through(seen[0], calls, sharing=True)
        inputs.append(keep(seen[0]))
        # Most of what the blocks are given, such as positions, is the same tensor for them all.
        kept = partial(wrappers.map_tensors, cache(keep))
        for block, call in zip(blocks, calls, strict=True):
            block.calls.append(Call(*kept((call.args, call.kwargs))))
    return Stack(blocks, inputs, lambda index, last: run(batches[index], last)[0])


def probe(batch: Batch) -> Batch:
    """Returns the batch's first few tokens, all scored: enough to try a model on."""
    tokens = batch.tokens[:1, :16]
    return Batch([0], tokens, torch.arange(tokens.numel()), torch.full_like(tokens[0], -1))


def _refusal(model: PreTrainedModel) -> UserError:
    return UserError(
        f"the blocks of this {model.config.model_type} model cannot be run one at a time, "
        "as GPTQ needs. Set compress.init to awq or rtn."
    )


def linear_layers(module: nn.Module) -> dict[str, nn.Linear]:
    """Returns the linear layers inside `module` by their names."""
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, nn.Linear)}


def by_input(layers: dict[str, Any], run: Callable[[], object]) -> list[tuple[str, ...]]:
    """Returns the layers that `run` calls, in the order of use and grouped by their input."""
    seen: dict[str, Tensor | None] = {}

    def see(name: str, given: Tensor | None, _: Tensor) -> None:
        seen.setdefault(name, given)

    with forward_hooks(layers, see):
        run()
    groups: dict[int, list[str]] = {}
    for name, given in seen.items():
        groups.setdefault(id(given), []).append(name)
    return [tuple(group) for group in groups.values()]


@contextmanager
def forward_hooks(
    modules: dict[str, Any], see: Callable[[str, Tensor | None, Tensor], None]
) -> Iterator[None]:
    """Calls `see` with each module's name, positional input and output as it finishes."""

    def hook(name: str, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        see(name, args[0] if args else None, hidden_states_of(output))

    with ExitStack() as stack:
        for name, module in modules.items():
            stack.enter_context(module.register_forward_hook(partial(hook, name)))
        yield
