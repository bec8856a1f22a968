"""A Transformers model taken apart, so that its blocks can be run one at a time."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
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


@dataclass
class Stack:
    """A model as a chain of blocks, for some batches. Hidden states are [batch, length, width]."""

    blocks: list[Block]
    batches: list[Batch]
    embed: Callable[[Batch], tuple[Tensor, list[Call]]]  # the first block's input, and all calls
    # A batch and the last block's output, to `hidden_states`. It computes where that output is.
    finish: Callable[[Batch, Tensor], Tensor]
    inputs: list[Tensor] = field(default_factory=list)  # of the first block, one for each batch

    def load(self, batches: list[Batch]) -> None:
        """Makes these the batches, with their inputs and the blocks' calls."""
        embedded = list(map(self.embed, batches))
        self.batches, self.inputs = batches, [hidden for hidden, _ in embedded]
        for number, block in enumerate(self.blocks):
            block.calls[:] = [calls[number] for _, calls in embedded]

    def halve(self) -> None:
        """Splits each batch of several rows. All positions, padding too, stay in their order."""
        if any(len(batch.tokens) > 1 for batch in self.batches):
            self.load([half for batch in self.batches for half in _halves(batch)])

    def rebatched(self, stream: list[Tensor], keep: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Returns hidden states that were made for more or fewer halvings, in today's batches."""
        sizes = [len(batch.tokens) for batch in self.batches]
        if sizes == list(map(len, stream)):
            return stream
        rows = (row for hidden in stream for row in hidden)
        return [keep(torch.stack([row.cpu() for row in islice(rows, size)])) for size in sizes]


def _halves(batch: Batch) -> list[Batch]:
    if not (middle := len(batch.tokens) // 2):
        return [batch]
    indices, tokens, start = batch.indices, batch.tokens, batch.tokens[:middle].numel()
    early, late = batch.scored < start, batch.scored >= start
    return [
        Batch(indices[:middle], tokens[:middle], batch.scored[early], batch.following[early]),
        Batch(indices[middle:], tokens[middle:], batch.scored[late] - start, batch.following[late]),
    ]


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
    layers = {n: m for n, m in model.named_modules() if isinstance(m, GradientCheckpointingLayer)}
    return layers or find(model)


def capture(
    model: PreTrainedModel, batches: list[Batch], keep: Callable[[Tensor], Tensor] = Tensor.detach
) -> Stack:
    """Runs only what lies outside the blocks, once it is seen that they form a plain chain.

    Returns the blocks with their calls, and the first block's inputs, as `keep` keeps them.
    """
    if not (by_name := find(model)):
        raise _refusal(model)
    modules = list(by_name.values())

    trial = probe(batches[0])
    outputs: list[Any] = []
    with modules[0].register_forward_hook(lambda _, __, output: outputs.append(output)):
        expected = forward.hidden_states(model, trial)
    extras = outputs[0][1:] if isinstance(outputs[0], tuple | list) else None

    def run(
        batch: Batch, last: Tensor | None = None, stops: bool = False
    ) -> tuple[Tensor, list[Tensor], list[Call]]:
        seen, calls = [], []

        def record(_: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            seen.append(hidden_states)
            calls.append(Call(args, kwargs))
            if stops and len(calls) == len(modules):
                raise _EmbeddedError
            given = hidden_states if last is None else last
            return given if extras is None else (given, *extras)

        with wrappers.wrapping(model, dict.fromkeys(by_name, record)), suppress(_EmbeddedError):
            return forward.hidden_states(model, batch), seen, calls
        return seen[-1], seen, calls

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
    if len(calls) != len(by_name) or forward.relative_error(run(trial, hidden)[0], expected) > 1e-3:
        raise _refusal(model)

    def embed(batch: Batch) -> tuple[Tensor, list[Call]]:
        seen, calls = run(batch, stops=True)[1:]
        if sharing:
            through(seen[0], calls, sharing=True)
        # Most of what the blocks are given, such as positions, is the same tensor for them all.
        kept = partial(wrappers.map_tensors, cache(keep))
        return keep(seen[0]), [Call(*kept((call.args, call.kwargs))) for call in calls]

    # Most models end with one norm. It then serves alone, on any device.
    outside = [child for child in model.base_model.children() if _is_norm(child)]
    last_norms = (
        norm
        for norm in reversed(outside)
        if all(weight.shape == hidden.shape[-1:] for weight in norm.parameters())
        and torch.equal(norm(hidden).flatten(0, 1), run(trial, hidden)[0])
    )
    last_norm = next(last_norms, None)

    def finish(batch: Batch, last: Tensor) -> Tensor:
        if last_norm is None:
            return run(batch, last.to(batch.tokens.device))[0].to(last.device)
        normed: Tensor = copy.deepcopy(last_norm).to(last.device)(last)
        return normed.flatten(0, 1).index_select(0, devices.moved(batch.scored, last.device))

    pairs = zip(by_name.items(), calls, strict=True)
    stack = Stack([Block(*named, [], (call, first)) for named, call in pairs], [], embed, finish)
    stack.load(batches)
    return stack


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


class _EmbeddedError(Exception):
    """Cuts a forward pass short at the last block."""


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
