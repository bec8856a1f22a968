"""A plain Transformers model that runs on quantized weights, and the quantizers behind them.

The weights change only when the optimizer steps, so the quantizers run per step, not per
microbatch:

1. `refresh` writes `FQ(W + B·A)` into the model, with no gradient.
2. Microbatches run through the model, and sum their gradients on those weights.
3. `backpropagate` sends each sum back through its quantizer, and frees it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from stages.core import models, quantizers
from stages.core.compressed import Compressed, scale_inputs
from stages.core.errors import UserError


class Student:
    def __init__(
        self, model: PreTrainedModel, compressed: Compressed, where: models.Placement = models.CPU
    ) -> None:
        """Takes over `model`, which must be in fp32 so that its weights are the checkpoint's."""
        self.model = model
        self.compressed = compressed
        self._input_scales = {k: v.to(where.device) for k, v in compressed.input_scales.items()}
        self._float_weights: dict[str, Tensor] = {}
        for name, weight in model.named_parameters():
            source = compressed.weights.get(name, weight.data)
            layout = compressed.layouts.get(name)
            if layout and layout.trainable:
                compressed.quantizers[name].to(where.device)
                self._float_weights[name] = models.narrowest(source).to(where.device)
                weight.requires_grad_(True)
            elif layout:
                weight.data = self._quantize(name, source, compressed.input_scales)
            else:
                weight.data = source
            weight.data = weight.data.to(where.device, where.dtype)
        model.to(where.device)  # Buffers keep their dtype: rotary frequencies need fp32.
        self.refresh()

    def _quantize(self, name: str, source: Tensor, input_scales: dict[str, Tensor]) -> Tensor:
        weight = quantizers.quantize(self.compressed.quantizers[name], source)
        # Scaling a layer's input equals scaling its weight, which needs no hook.
        return weight * input_scales[name] if name in input_scales else weight

    @torch.no_grad()
    def refresh(self) -> None:
        for name, source in self._float_weights.items():
            self.model.get_parameter(name).copy_(self._quantize(name, source, self._input_scales))

    def backpropagate(self) -> None:
        for name, source in self._float_weights.items():
            weight = self.model.get_parameter(name)
            gradient, weight.grad = weight.grad, None
            if gradient is not None:
                quantized = self._quantize(name, source, self._input_scales)
                quantizers.backpropagate(quantized, gradient)

    def sign_scale_gradients(self) -> None:
        """Call it once between `backpropagate` and the optimizer's step."""
        for name in self._float_weights:
            quantizers.sign_scale_gradient(self.compressed.quantizers[name])

    def parameter_groups(self, lr: float, scale_lr: float) -> list[dict[str, Any]]:
        """Adapters first. Each layer's ranges then move at `scale_lr` times their mean size."""
        trained = [self.compressed.quantizers[name] for name in self._float_weights]
        adapters = [getattr(one, key) for one in trained for key in quantizers.ADAPTERS]
        return [{"params": adapters, "lr": lr}] + [
            {
                "params": list(quantizers.ranges(one).values()),
                "lr": scale_lr * quantizers.mean_range(one),
                "weight_decay": 0.0,
            }
            for one in trained
        ]

    def state(self) -> dict[str, Tensor]:
        return self.compressed.state()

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


def packed(model: PreTrainedModel, compressed: Compressed) -> PreTrainedModel:
    """Turn the float `model` into the student with integer weights, ready to export."""
    for name, weight in compressed.weights.items():
        model.get_parameter(name).data = weight
    scale_inputs(model, compressed.input_scales)
    return quantizers.pack(model, compressed.quantizers)
