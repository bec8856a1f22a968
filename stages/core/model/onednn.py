"""Faster products in fp32 on an x86 CPU, through oneDNN.

Torch's own go through MKL, which leaves out AVX-512 on processors that are not Intel's.
"""

import platform
from typing import Any

import torch
from torch import Tensor, nn

from stages.core.model import devices

_USUAL_ROWS = 64
_LEAST_PRODUCTS = 2**24  # below which the call costs more than it saves
_IS_THERE = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()


def linear(given: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Does as torch's `linear`, forwards and backwards."""
    if torch.overrides.has_torch_function_unary(given):  # NNCF finds the layers by this call.
        return nn.functional.linear(given, weight, bias)
    is_plain = _IS_THERE and given.is_cpu and given.dtype == weight.dtype == torch.float32
    is_large = given.numel() * len(weight) >= _LEAST_PRODUCTS and type(weight.data) is Tensor
    if not (is_plain and is_large) or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(given, weight, bias)
    product: Tensor = _Product.apply(given, weight)
    return product if bias is None else product + bias


def use(model: nn.Module) -> None:
    """Has the model's linear layers call `linear`."""
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear


def prepack(model: nn.Module) -> None:
    """Lays the weights out once, for a model that will do nothing but generate.

    Otherwise each call does so, which for one decoding step costs as much as multiplying.
    """
    dtypes = torch.float32, devices.autocast_dtype(devices.CPU.device)
    for name, layer in list(model.named_modules()) if _IS_THERE else ():
        if type(layer) in (nn.Linear, Linear) and layer.weight.dtype in dtypes:
            model.set_submodule(name, _Prepacked(layer))


class Linear(nn.Linear):
    def forward(self, given: Tensor) -> Tensor:
        return linear(given, self.weight, self.bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(given if ctx.needs_input_grad[1] else None, weight)
        return _times_transposed(given, weight)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (gradient,), (given, weight) = outer, ctx.saved_tensors
        by_input = _times_transposed(gradient, weight.T) if ctx.needs_input_grad[0] else None
        if given is None:
            return by_input, None
        return by_input, _times_transposed(gradient.flatten(0, -2).T, given.flatten(0, -2).T)


class _Prepacked(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight, self.bias = layer.weight.data.contiguous(), layer.bias
        for hook in layer._forward_pre_hooks.values():  # It may round its inputs.
            self.register_forward_pre_hook(hook)
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)

    def forward(self, given: Tensor) -> Tensor:
        if not given.numel():  # an expert that no token has chosen
            return given.new_empty(*given.shape[:-1], self.weight.shape[0])
        return _times_transposed(given, self.weight, self.bias)


def _times_transposed(given: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.as_tensor(torch.ops.mkldnn._linear_pointwise(given, weight, bias, "none", [], ""))
