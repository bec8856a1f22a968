"""Has a model round its layers' inputs, as a runtime does that multiplies in a narrow type.

The trainer and the scorer both come here, and so see the same model. Most grids round no inputs,
and for them nothing here has any effect.
"""

from collections.abc import Callable, Container, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stages.core.model import experts, structure
from stages.core.model.streaming import Changes, Replacements
from stages.core.quant.grid import Grid, Rounding


def round_inputs(model: nn.Module, tensors: Mapping[str, Any]) -> None:
    """Makes the layers of these `Packed` weights round their inputs, where their grids ask for it.

    A gradient passes straight through the rounding.
    """
    rounded = {name: weight for name, weight in tensors.items() if weight.scheme.rounds_inputs}
    _attach(model, {n: weight.scheme.input_rounding(weight) for n, weight in rounded.items()})


def uncalibrated(changes: Changes, grids: Mapping[str, Grid[Any]]) -> Changes:
    """Returns `changes` that also make the layers round their inputs, with no help from data."""
    roundings = {n: grid.input_rounding(None) for n, grid in grids.items() if grid.rounds_inputs}
    return after(partial(_attach, roundings=roundings), changes)


def after(prepare: Callable[[Any], None], changes: Changes) -> Changes:
    """Returns `changes` that first hand the model to `prepare`."""

    def changed(model: Any) -> Replacements:
        prepare(model)
        return changes(model)

    return changed


def largest(inputs: Tensor) -> Tensor:
    """Returns the largest size among them, in fp32."""
    return torch.stack(inputs.aminmax()).abs().max().float()


def watch_inputs(model: nn.Module, names: Iterable[str]) -> Callable[[], dict[str, Tensor]]:
    """Returns what tells the largest input that each of these weights has had since.

    The experts of a stack share theirs.
    """
    stacks, seen = structure.expert_stacks(model), dict[object, Tensor]()

    def see(place: object, inputs: Tensor) -> Tensor:
        seen[place] = torch.maximum(most := largest(inputs), seen.get(place, most))
        return inputs

    places = {name: _place(name, stacks) for name in names}
    _attach(model, {name: partial(see, place) for name, place in places.items()})
    return lambda: {name: seen.get(place, torch.zeros(())) for name, place in places.items()}


def _place(name: str, stacks: Container[str]) -> tuple[str, str | None]:
    """Returns the module that rounds the weight's inputs, and for experts also which stack."""
    layer = name.removesuffix(".weight")
    if (parent := layer.rsplit(".", 2)[0]) not in stacks:
        return layer, None
    return parent, experts.DOWN if layer.endswith(experts.DOWN) else experts.UP


def _attach(model: nn.Module, roundings: Mapping[str, Rounding]) -> None:
    """A stack of experts has one rounding, so that it can still be multiplied at once."""
    stacks = structure.expert_stacks(model) if roundings else {}
    for name, rounding in roundings.items():
        (module, stack), passing = _place(name, stacks), partial(_straight_through, rounding)
        if stack:
            stacks[module].roundings = {**stacks[module].roundings, stack: passing}
        else:
            model.get_submodule(module).register_forward_pre_hook(partial(_before_layer, passing))


def _before_layer(rounding: Rounding, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return rounding(args[0]), *args[1:]


def _straight_through(rounding: Rounding, inputs: Tensor) -> Tensor:
    if not inputs.numel():
        return inputs
    with torch.autocast(inputs.device.type, enabled=False):
        rounded = rounding(inputs.detach().float()).to(inputs.dtype)
    return rounded + (inputs - inputs.detach()) if inputs.requires_grad else rounded
