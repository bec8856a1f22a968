"""A plain Transformers model that runs on quantized weights, and what is tuned behind them.

The weights change only when the optimizer steps, so they are computed per step, not per microbatch:

1. `refresh` writes the quantized weights into the model, with no gradient.
2. Microbatches run through the model, and sum their gradients on those weights.
3. `backpropagate` sends each sum back to what is tuned, and frees it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from stages.core import models, quantizers
from stages.core.adapters import Adapters
from stages.core.compressed import Compressed, State, scale_inputs
from stages.core.errors import UserError
from stages.core.frozen import FrozenCodes


class Student:
    def __init__(
        self, model: PreTrainedModel, compressed: Compressed, where: models.Placement = models.CPU
    ) -> None:
        """Takes over `model`, which must be in fp32 so that its weights are the checkpoint's."""
        self.model = model
        self.compressed = compressed
        self._input_scales = {k: v.to(where.device) for k, v in compressed.input_scales.items()}
        self._matrices: dict[str, Tensor] = {}  # the 4-bit weights, before their quantizers
        self._vectors: dict[str, Tensor] = {}  # the weights of norms, and biases
        body = set(model.base_model.parameters())
        for name, weight in model.named_parameters():
            source = compressed.weights.get(name, weight.data)
            layout = compressed.layouts.get(name)
            if layout and layout.trainable:
                compressed.quantizers[name].to(where.device)
                self._matrices[name] = models.narrowest(source).to(where.device)
                weight.requires_grad_(True)
            elif layout:
                quantized = quantizers.quantize(compressed.quantizers[name], source)
                weight.data = _scaled(quantized, compressed.input_scales.get(name))
            else:
                weight.data = source
                if weight.ndim == 1 and weight in body:
                    self._vectors[name] = source.to(where.device, copy=True)
            weight.data = weight.data.to(where.device, where.dtype)
        model.to(where.device)  # Buffers keep their dtype: rotary frequencies need fp32.
        self._tuned: Adapters | FrozenCodes = Adapters(compressed, self._matrices)
        self.refresh()

    @torch.no_grad()
    def freeze_codes(self, start: State) -> None:
        """From now on the codes are those of `start`, a state from before this call."""
        self.compressed.restore(start)
        self._tuned = FrozenCodes(self.compressed, self._matrices, self._vectors)
        for name in self._vectors:
            self.model.get_parameter(name).requires_grad_(True)
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        for name in self._tuned.names():
            weight = _scaled(self._tuned.weight(name), self._input_scales.get(name))
            self.model.get_parameter(name).copy_(weight)

    @torch.no_grad()
    def backpropagate(self) -> None:
        for name in self._tuned.names():
            weight = self.model.get_parameter(name)
            gradient, weight.grad = weight.grad, None
            if gradient is not None:
                self._tuned.backpropagate(name, _scaled(gradient, self._input_scales.get(name)))

    def parameter_groups(self, lr: float, scale_lr: float) -> list[dict[str, Any]]:
        return self._tuned.parameter_groups(lr, scale_lr)

    @torch.no_grad()
    def state(self) -> State:
        return self._tuned.state()

    def enable_gradient_checkpointing(self) -> None:
        """Transformers' own switch works only in training mode, which would turn dropout on."""
        blocks = [m for m in self.model.modules() if isinstance(m, GradientCheckpointingLayer)]
        if not blocks:
            raise UserError(
                f"{self.model.config.model_type} models have no blocks to checkpoint. "
                "Set finetune.gradient_checkpointing to false."
            )
        for block in blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def _scaled(weight: Tensor, input_scale: Tensor | None) -> Tensor:
    """Scaling a layer's input equals scaling its weight, which needs no hook."""
    return weight if input_scale is None else weight * input_scale


def packed(model: PreTrainedModel, compressed: Compressed) -> PreTrainedModel:
    """Turn the float `model` into the student with integer weights, ready to export."""
    for name, weight in compressed.weights.items():
        model.get_parameter(name).data = weight.float()
    scale_inputs(model, compressed.input_scales)
    return quantizers.pack(model, compressed.quantizers)
