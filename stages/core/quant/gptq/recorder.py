"""Gathers the statistics of one block's inputs and gradients, batch by batch."""

from collections import Counter, defaultdict
from collections.abc import Container
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from stages.core.model import blocks, devices, experts, structure
from stages.core.quant.gptq import folding, hessian, prediction
from stages.core.quant.gptq.hessian import SecondMoment, squared_lengths

STREAM = "stream/strength"  # the sum of |g|² |x|² at the block's input
# Without this power of their length, the few longest gradients would swamp their moment.
_GRADIENT_POWER = -0.3
_TOKENS_PER_INPUT = 3  # The inputs' moment serves only the prediction, for which these are enough.
# A few inputs are many times longer than all others. They share one direction, which feedback
# keeps free of error. GPTQ's prediction caps squared lengths at this many times the 90th centile.
_MASSIVE = 4


def owner(layer: str, dense: Container[str] = ()) -> str:
    """Returns the name under which the moment of that layer's gradients is kept."""
    is_shared = layer not in dense and layer.endswith(experts.DOWN)  # They all add to one stream.
    return structure.kind_and_number(layer)[0] if is_shared else layer


class Recorder:
    """Each layer gets the second moment of its gradients, which experts' last layers share."""

    def __init__(self, block: nn.Module, device: torch.device) -> None:
        self._layers, self._dense = blocks.linear_layers(block), structure.dense(block)
        self._device = device
        self._seen: dict[str, tuple[Tensor, Tensor]] = {}
        self._lengths: dict[str, list[Tensor]] = defaultdict(list)
        self._outputs: dict[str, SecondMoment] = {}
        self._inputs: dict[tuple[str, ...], SecondMoment] = {}  # by the layers that read them
        self._counted: Counter[tuple[str, ...]] = Counter()  # the tokens in those
        self._sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))

    def watching(self) -> AbstractContextManager[None]:
        """Returns the context for a batch's forward pass."""

        def see(layer: str, given: Tensor | None, output: Tensor) -> None:
            assert given is not None
            self._seen[layer] = given, output

        return blocks.forward_hooks(self._layers, see)

    def backpropagate(self, hidden: Tensor, output: Tensor, gradient: Tensor) -> Tensor:
        """Records the batch just watched, and returns the gradient at the block's input."""
        seen, self._seen, found = self._seen, {}, {}
        for layer, (_, own) in seen.items():
            own.register_hook(lambda grad, layer=layer: found.update({layer: grad.flatten(0, -2)}))
        earlier = torch.autograd.grad(output, hidden, gradient)[0]
        self._sums[STREAM] += (
            squared_lengths(earlier).flatten() @ squared_lengths(hidden.detach()).flatten()
        )
        groups = defaultdict(list)
        for layer in (name for name in seen if name in found):
            groups[id(seen[layer][0])].append(layer)
        for layers in groups.values():
            given = seen[layers[0]][0].detach().flatten(0, -2)
            self._record(given, {layer: found.pop(layer) for layer in layers})
        return earlier

    def _record(self, given: Tensor, gradients: dict[str, Tensor]) -> None:
        sizes = squared_lengths(given)
        lengths = {layer: squared_lengths(rows) for layer, rows in gradients.items()}
        dense = tuple(layer for layer in gradients if layer in self._dense)
        for layer, rows in gradients.items():
            self._sums[f"{layer}/strength"] += lengths[layer] @ sizes
            factors = lengths[layer].clamp(min=1e-30) ** _GRADIENT_POWER
            self._moment(self._outputs, owner(layer, self._dense), rows).add(
                rows * factors[:, None].to(rows.dtype)
            )
            if layer not in dense:
                for key, values in ((f"{layer}/rows", rows), (f"{layer}/columns", given)):
                    self._sums[key] = self._sums[key] + values.float().square().sum(0)
        if not dense:
            return
        capped = sizes.clamp(max=_MASSIVE * sizes.sort().values[len(sizes) * 9 // 10])
        for layer in dense:
            self._sums[f"{layer}/capped_strength"] += lengths[layer] @ capped
            self._lengths[layer].append(lengths[layer])
        if self._counted[dense] < _TOKENS_PER_INPUT * given.shape[1]:
            self._counted[dense] += len(given)
            dtype = devices.autocast_dtype(self._device)
            factors = hessian.emphasis(sizes, torch.stack([lengths[n] for n in dense]).sum(0))
            self._moment(self._inputs, dense, given).add(given.to(dtype) * factors.to(dtype))

    def _moment(self, moments: dict[Any, SecondMoment], key: Any, rows: Tensor) -> SecondMoment:
        if key not in moments:
            moments[key] = SecondMoment(rows.shape[1], self._device)
        return moments[key]

    def results(self) -> dict[str, Tensor]:
        """Returns tensors named `LAYER/PART`, and `STREAM`.

        Each layer has `kl`: `prediction.kl_by_group` summed over the scored tokens, in one row for
        GPTQ and one for plain rounding. A dense one also has the parts of a `Sensitivity`, and
        `input`, a number that it shares with the layers that read the same.
        """
        found = {STREAM: self._sums[STREAM]}
        for number, layers in enumerate(list(self._inputs)):
            found |= self._of_dense(layers)
            found |= {f"{layer}/input": torch.tensor(number) for layer in layers}
        for layer in (name for name in self._layers if f"{name}/rows" in self._sums):
            rows, columns = (self._sums[f"{layer}/{key}"] for key in ("rows", "columns"))
            kl = self._kl(layer, "strength", 1.0, *map(prediction.shares, (rows, columns)))
            found[f"{layer}/kl"] = torch.stack([kl, kl])
        for name, moment in self._outputs.items():  # Those of the experts are left.
            found[f"{name}/outputs"] = hessian.triangle(moment.total().bfloat16())
        return found

    def _of_dense(self, layers: tuple[str, ...]) -> dict[str, Tensor]:
        found = {f"{layer}/tokens": torch.cat(self._lengths[layer]).bfloat16() for layer in layers}
        tokens = int(found[f"{layers[0]}/tokens"].count_nonzero())  # as the rounding will have
        moment = self._inputs.pop(layers).total()
        columns = prediction.shares(moment.diagonal())
        pivots = hessian.of_inputs(moment, tokens).shares()
        del moment
        for layer in layers:
            outputs, weight = self._outputs.pop(layer).total(), self._layers[layer].weight
            found[f"{layer}/outputs"] = hessian.triangle(outputs.bfloat16())
            plain = prediction.shares(outputs.diagonal())
            rows = hessian.of_outputs(outputs, tokens, weight).shares()
            scales = folding.column_scales(pivots, plain @ weight.square())
            found[f"{layer}/kl"] = torch.stack(
                [
                    self._kl(layer, "capped_strength", scales, rows, pivots / scales.square()),
                    self._kl(layer, "strength", 1.0, plain, columns),
                ]
            )
        return found

    def _kl(
        self, layer: str, kind: str, scales: Tensor | float, rows: Tensor, columns: Tensor
    ) -> Tensor:
        weight, strength = self._layers[layer].weight * scales, self._sums[f"{layer}/{kind}"]
        return prediction.kl_by_group(weight, strength, rows, columns)
