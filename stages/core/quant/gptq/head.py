"""GPTQ for the output head, whose rows are rounded apart from each other, a slice at a time."""

from pathlib import Path

import torch
from torch import Tensor

from stages.core.model import devices
from stages.core.quant.gptq import fisher, hessian, ldlq
from stages.core.quant.grid import Grid, P, joined, require_storable

_ELEMENTS_AT_ONCE = {"cpu": 2**21, "cuda": 2**27}
_BYTES = 128  # for an element while it is rounded, with plenty to spare


def quantize(weight: Tensor, grid: Grid[P], measured: Path, device: torch.device) -> P:
    """Returns the head's weight rounded with error feedback, on the host."""
    require_storable(weight, "the head")
    moment, tokens = fisher.head_inputs(measured)
    inputs = hessian.of_inputs(moment.to(device), tokens, ldlq.group_to_keep(grid))
    parts, elements = [], min(_ELEMENTS_AT_ONCE[device.type], devices.free_bytes(device) // _BYTES)
    for rows in weight.split(max(1, elements // weight.shape[1])):
        with devices.tensor_cores():
            (rounded,) = ldlq.round_layers([rows.to(device).float()], grid, inputs)
        parts.append(rounded.map(Tensor.cpu))
    return joined(parts)
