"""Faster generation on the CPU, with weights laid out once for oneDNN.

The plain product lays a weight out anew in every call, which for the few rows of one decoding step
costs about as much as multiplying.
"""

import platform

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.model import blocks, structure

_USUAL_ROWS = 64


class _PrepackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(
            layer.weight.data.contiguous(), _USUAL_ROWS
        )
        self.bias = layer.bias

    def forward(self, given: Tensor) -> Tensor:
        if not given.numel():  # an expert that no token has chosen
            return given.new_empty(*given.shape[:-1], self.weight.shape[0])
        linear = torch.ops.mkldnn._linear_pointwise
        return torch.as_tensor(linear(given, self.weight, self.bias, "none", [], ""))


def for_generation(model: PreTrainedModel) -> PreTrainedModel:
    """Returns `model`, which can then do nothing but infer. Only fp32 on an x86 CPU is changed."""
    has_onednn = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
    if has_onednn and model.device.type == "cpu" and model.dtype == torch.float32:
        # A state-space layer may read its linear layers' weights itself.
        names = [] if structure.has_state(model) else list(blocks.linear_layers(model))
        for name in names:
            if type(layer := model.get_submodule(name)) is nn.Linear:
                model.set_submodule(name, _PrepackedLinear(layer))
    return model
