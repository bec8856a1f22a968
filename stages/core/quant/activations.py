"""Has a model round its layers' inputs, as a runtime does that multiplies in a narrow type.

GPTQ, the trainer and the scorer all come here, and so see the same model. Most grids round no
inputs, and for them nothing here has any effect.
"""

from collections.abc import Callable, Mapping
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


def _attach(model: nn.Module, roundings: Mapping[str, Rounding]) -> None:
    """A stack of experts has one rounding, so that it can still be multiplied at once."""
    stacks = structure.expert_stacks(model) if roundings else {}
    for name, rounding in roundings.items():
        layer, passing = name.removesuffix(".weight"), partial(_straight_through, rounding)
        if (stack := stacks.get(layer.rsplit(".", 2)[0])) is not None:
            key = experts.DOWN if layer.endswith(experts.DOWN) else experts.UP
            stack.roundings = {**stack.roundings, key: passing}
        else:
            model.get_submodule(layer).register_forward_pre_hook(partial(_before_layer, passing))


def _before_layer(rounding: Rounding, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return rounding(args[0]), *args[1:]


def _straight_through(rounding: Rounding, inputs: Tensor) -> Tensor:
    if not inputs.numel():
        return inputs
    with torch.autocast(inputs.device.type, enabled=False):
        rounded = rounding(inputs.detach().float()).to(inputs.dtype)
    return rounded + (inputs - inputs.detach()) if inputs.requires_grad else rounded
