"""What is tuned through NNCF's `FQ(W + B·A)`: the ranges, and either the adapters or W itself."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.model import devices, structure
from stages.core.model.ranks import Ranks, Shared
from stages.core.model.streaming import Replacements
from stages.core.quant import awq, fq_lora, layouts
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.tensor import QuantizedTensor, as_float
from stages.core.train.learner import Named
from stages.core.train.trainable.full_weights import FullWeights

Sources = dict[str, Tensor | QuantizedTensor]  # each W
_BORDER = 0.499  # of a step; at a half, NNCF's arithmetic may round either way


def sources(
    model: PreTrainedModel, start: QuantizedModel, init: str, rotated: Replacements, full: bool
) -> Sources:
    """Returns the weights to tune, as they were before `init` rounded them.

    A weight near the border of two levels crosses it after a small step, so tuning starts from
    those weights. They are `model`'s, `rotated`, and rescaled as AWQ did. GPTQ's codes are not the
    nearest to any, and stay packed.
    """
    weights: Sources = {}
    tunable = structure.tunable(model)
    for name, weight in model.named_parameters():
        tensor = start.tensors.get(name)
        if not (name in tunable if full else tensor and layouts.is_tuned(tensor.scheme)):
            continue
        if tensor and init == "gptq":
            weights[name] = tensor
        elif tensor and (name in rotated or init == "awq"):
            unrounded = rotated[name]().cpu() if name in rotated else weight.data
            weights[name] = _within_levels(unrounded, tensor, rescale=init == "awq")
        else:
            weights[name] = weight.data
    return weights


def _within_levels(weight: Tensor, quantized: QuantizedTensor, rescale: bool) -> Tensor:
    """Returns `weight` in fp16, with any element that would round to another code on its level."""
    levels, (step, low) = quantized.dequantize(), quantized.grid()
    if rescale:
        rows, columns = awq.rescaling(weight.float(), levels)
        weight = weight * rows * columns
    grouped = *step.shape[:-1], -1
    steps = (weight.half().view(grouped) / step).clamp_(low, low + quantized.scheme.top)
    offsets = steps.sub_(levels.view(grouped) / step).abs_().view_as(levels)
    return torch.where(offsets < _BORDER, weight.half(), levels.half())


class ThroughQuantizers:
    """The `Parametrization` that starts as exactly `start`: W rounds to its codes, and B is 0."""

    def __init__(
        self,
        start: QuantizedModel,
        whole: Sources,
        rank: int,
        seed: int,
        full: bool,
        device: torch.device,
        ranks: Ranks,
    ) -> None:
        """Empties `whole`, the result of `sources`. If `full`, they learn, and no adapter does."""
        self.names, self._schemes = list(whole), start.schemes()
        self._sources: dict[str, Any] = {}
        for name in self.names:
            if isinstance(source := whole.pop(name), QuantizedTensor):
                source = source.map(lambda part: ranks.rows(part).to(device))
            elif source.itemsize == 2 or full:
                source = ranks.rows(source).to(device)
            else:
                source = devices.lossless_half(ranks.rows(source)).to(device)
            self._sources[name] = (
                nn.Parameter(as_float(source).to(torch.float32, copy=True)) if full else source
            )
        self._masters = FullWeights(self._sources if full else {})

        # No group crosses a row, so a rank's quantizers cover its own rows, and only A is shared.
        built = fq_lora.for_model(start, rank, seed, ranks.rows)
        self.quantizers = {name: q.to(device) for name, q in built if name in self._sources}
        self._range_sizes = {
            name: fq_lora.mean_range(start.tensors[name])
            for name in self.quantizers
            if layouts.is_tuned(self._schemes[name])
        }
        self._adapted = [] if full else list(self.quantizers.values())
        for quantizer in self._adapted:
            quantizer.lora_A.requires_grad_()
            quantizer.lora_B.requires_grad_()
        self._a = Shared([quantizer.lora_A for quantizer in self._adapted], ranks)

    def weights(self) -> Iterator[Named]:
        self._a.gather()
        return ((name, self.weight(name, torch.float32)) for name in self.names)

    def weight(self, name: str, dtype: torch.dtype) -> Tensor:
        weight = as_float(self._sources[name])
        if name in self.quantizers:
            weight = fq_lora.quantize(self.quantizers[name], weight)
        return weight.to(dtype)

    def backpropagate(self, gradients: Iterable[Named]) -> None:
        """Passes the gradient straight through the quantizers whose ranges are not tuned."""
        for name, gradient in gradients:
            if name in self._range_sizes:
                source = as_float(self._sources[name])
                gradient = fq_lora.backpropagate(self.quantizers[name], source, gradient)
            if name in self._masters.masters:
                self._sources[name].grad = gradient.float()
        self._a.scatter_gradients()

    def parameter_groups(self, lr: float, scale_lr: float) -> list[dict[str, Any]]:
        """Ranges move at `scale_lr` times their mean size in the layer."""
        adapters = [*self._a.parts, *(quantizer.lora_B for quantizer in self._adapted)]
        groups = [{"params": adapters, "lr": lr}, *self._masters.parameter_groups(lr, scale_lr)]
        for name, size in self._range_sizes.items():
            ranges = list(fq_lora.ranges(self.quantizers[name]).values())
            groups.append({"params": ranges, "lr": scale_lr * size, "weight_decay": 0.0})
        return groups

    def state(self) -> QuantizedModel:
        tensors = {
            name: fq_lora.absorbed(quantizer, as_float(self._sources[name]), self._schemes[name])
            for name, quantizer in self.quantizers.items()
        }
        floats = {n: w.to("cpu", copy=True) for n, w in self._sources.items() if n not in tensors}
        return QuantizedModel(tensors, floats)
