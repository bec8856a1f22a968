"""A model's output head, apart from the model: last hidden states in, fp32 logits out."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from stages.core.data.batches import Batch
from stages.core.errors import UserError
from stages.core.model import devices, forward, onednn

_CHECKED_POSITIONS = 64
_PARTS = 16  # of a weight in 16 bits


@dataclass(frozen=True)
class Head:
    """Turns hidden states, [positions, width], into logits, [positions, vocabulary]."""

    weight: Tensor  # [vocabulary, width]; in 16 bits it is widened a part at a time
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float = 0.0  # 0: none

    def __call__(self, hidden: Tensor) -> Tensor:
        if hidden.is_cuda and hidden.dtype == self.weight.dtype != torch.float32:
            return self.transformed(_WideProduct.apply(hidden, self.weight))
        hidden = hidden.float()
        if self.weight.dtype == torch.float32:
            return self.transformed(onednn.linear(hidden, self.weight))
        products = [onednn.linear(hidden, part.float()) for part in self.weight.chunk(_PARTS)]
        return self.transformed(torch.cat(products, -1))

    def transformed(self, product: Tensor) -> Tensor:
        """Returns the logits, given the product of the hidden states and the weight."""
        logits = product if self.bias is None else product + self.bias
        if self.scale != 1:
            logits = logits * self.scale
        if self.softcap:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        return logits

    def to(self, device: torch.device) -> "Head":
        """Returns the same head on `device`."""
        bias = None if self.bias is None else self.bias.to(device)
        return Head(self.weight.to(device), bias, self.scale, self.softcap)


class _WideProduct(torch.autograd.Function):
    """Multiplies 16-bit tensors on a GPU, and returns the fp32 sums unrounded."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        product = torch.mm(hidden.flatten(0, -2), weight.T, out_dtype=torch.float32)
        return product.view(*hidden.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor, Tensor | None]:
        hidden, weight = ctx.saved_tensors
        gradient = outer[0].to(weight.dtype).flatten(0, -2)
        by_weight = gradient.T @ hidden.flatten(0, -2) if ctx.needs_input_grad[1] else None
        return (gradient @ weight).view_as(hidden), by_weight


def current(model: PreTrainedModel, widened: bool = True) -> Head:
    """Returns the model's head as it is now. Gradients go through it to the model's weights.

    Unless it is `widened` to fp32, it takes no memory beside the model's.
    """
    layer, config = model.get_output_embeddings(), model.config.get_text_config()
    multiplier = getattr(config, "logit_scale", None) or 1.0
    divisor = getattr(config, "logits_scaling", None) or 1.0
    return Head(
        layer.weight.float() if widened else layer.weight,
        None if layer.bias is None else layer.bias.float(),
        multiplier / divisor,
        getattr(config, "final_logit_softcapping", None) or 0.0,
    )


@torch.no_grad()
def verified(model: PreTrainedModel, batch: Batch, widened: bool = True) -> Head:
    """Returns the model's head as a constant, once it is seen to give its logits on `batch`."""
    head = current(model, widened)
    bias = None if head.bias is None else head.bias.detach()
    head = replace(head, weight=head.weight.detach(), bias=bias)
    tokens = batch.tokens[:1, :_CHECKED_POSITIONS]
    expected = model(input_ids=tokens, use_cache=False).logits
    if not expected.isfinite().all():
        raise UserError("the model's logits are not finite. Check its weights for NaN or infinity.")
    hidden = model.base_model(input_ids=tokens, use_cache=False).last_hidden_state
    same_width = hidden.shape[-1] == head.weight.shape[1]
    error = forward.relative_error(head(hidden), expected) if same_width else float("inf")
    if not error <= (1e-4 if model.dtype == torch.float32 else 5e-2):
        raise UserError(
            f"the last hidden states and the head of this {model.config.model_type} model do not "
            f"reproduce its logits (relative error {error:.2g}), so distillation would learn the "
            "wrong target. Add its transform of the logits to stages/core/model/heads.py, "
            "or choose another model."
        )
    return head


def save(head: Head, path: Path) -> None:
    """Stores the head, in 16 bits if that loses nothing."""
    tensors = {"weight": devices.lossless_half(head.weight.cpu())}
    if head.bias is not None:
        tensors["bias"] = head.bias.cpu()
    tensors["scale"] = torch.tensor(head.scale, dtype=torch.float64)
    tensors["softcap"] = torch.tensor(head.softcap, dtype=torch.float64)
    save_file(tensors, path)


def load(path: Path, device: torch.device, widened: bool = True) -> Head:
    """Returns the head that `save` stored: `widened` to fp32, or as it is stored."""
    stored = load_file(path)
    scale, softcap = stored["scale"].item(), stored["softcap"].item()
    head = Head(stored["weight"], stored.get("bias"), scale, softcap).to(device)
    return replace(head, weight=head.weight.float()) if widened else head
