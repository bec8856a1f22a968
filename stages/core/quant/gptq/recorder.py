"""Gathers the statistics of one block's inputs and gradients, batch by batch.

They predict the KL divergence that rounding a weight adds, without rounding it.

With E the error, H the second moment of the inputs x and G that of the gradients g, it is about
`½ · mean(|g|² |x|²) · trace(Eᵀ G E H) / (trace G · trace H)`. An error is spread evenly over its
step. GPTQ's feedback leaves of each diagonal element of H and G only its LDL pivot.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from stages.core.model import blocks, devices, experts, structure
from stages.core.quant.gptq import folding, hessian
from stages.core.quant.gptq.hessian import SecondMoment, squared_lengths
from stages.core.quant.inventory import MEASURED_GROUPS, MEASURED_STEPS

STREAM = "stream/strength"  # the sum of |g|² |x|² at the block's input
# Without this power of their length, the few longest gradients would swamp their moment.
_GRADIENT_POWER = -0.3
_LEAST_TOKENS = 1024
_TOKENS_PER_INPUT = 3  # The inputs' moment serves only the prediction, for which these are enough.
# A few inputs are many times longer than all others. They share one direction, which feedback
# keeps free of error. GPTQ's prediction caps squared lengths at this many times the 90th centile.
_MASSIVE = 4
_FINEST = MEASURED_GROUPS[0]  # The others are made of these.


def kl_by_group(weight: Tensor, strength: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Returns the KL of `MEASURED_STEPS` in each of the `MEASURED_GROUPS`.

    `strength` is `mean(|g|² |x|²)`. `rows` and `columns` are the cost of an error in each, as
    shares of G's trace and of H's. All may have a first axis of experts.
    """
    width, kls = weight.shape[-1], []
    weight = pad(weight, (0, -width % _FINEST)) if width % _FINEST else weight
    groups = weight.unflatten(-1, (-1, _FINEST))
    ends = torch.stack([groups.amax(-1), -groups.amin(-1)]).float().clamp_(min=0)
    for size in (min(width, group) if group > 0 else width for group in MEASURED_GROUPS):
        count = -(-size // _FINEST)
        spans = pad(ends, (0, -ends.shape[-1] % count)).unflatten(-1, (-1, count)).amax(-1).sum(0)
        costs = pad(columns, (0, -width % (count * _FINEST))).unflatten(-1, (-1, count * _FINEST))
        kls.append((rows[..., None, :] @ spans.square() @ costs.sum(-1, keepdim=True))[..., 0, 0])
    return torch.stack(kls, -1) * (strength[..., None] / (2 * 12 * MEASURED_STEPS**2))


def shares(diagonal: Tensor) -> Tensor:
    """Returns a moment's diagonal as shares of its trace, or 0 if that is 0."""
    return (diagonal / diagonal.sum(-1, keepdim=True)).nan_to_num(0.0, 0.0)


def shared_key(stack: str) -> str:
    """Returns the key of the gradients' moment at these experts' outputs, which join one stream."""
    return f"{stack}.*.{experts.DOWN}/outputs"


class Recorder:
    """Each layer gets the second moment of its gradients, which experts' last layers share.

    Nothing that it finds depends on how the positions are cut into batches.
    """

    def __init__(self, block: nn.Module, device: torch.device) -> None:
        self._layers, self._stacks = structure.dense(block), structure.expert_stacks(block)
        self._device = device
        self._seen: dict[str, tuple[Tensor, Tensor]] = {}
        self._routed: dict[tuple[str, str], tuple[Tensor, Tensor, Tensor]] = {}
        self._lengths: dict[str, list[Tensor]] = defaultdict(list)  # squared, of the gradients
        self._sizes: dict[tuple[str, ...], list[Tensor]] = defaultdict(list)  # and of the inputs
        self._outputs: dict[str, SecondMoment] = {}
        self._inputs: dict[tuple[str, ...], SecondMoment] = {}  # by the layers that read them
        self._counted: Counter[tuple[str, ...]] = Counter()  # the tokens in those
        self._sums: dict[str, Tensor] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The context for a batch's forward pass."""

        def see(layer: str, given: Tensor | None, output: Tensor) -> None:
            assert given is not None
            self._seen[layer] = given, output

        def see_routed(name: str, stack: str, given: Tensor, output: Tensor, ends: Tensor) -> None:
            self._routed[name, stack] = given.detach(), output, ends

        for name, module in self._stacks.items():
            module.watcher = partial(see_routed, name)
        try:
            with blocks.forward_hooks(self._layers, see):
                yield
        finally:
            for module in self._stacks.values():
                module.watcher = None

    def backpropagate(self, hidden: Tensor, output: Tensor, gradient: Tensor) -> Tensor:
        """Records the batch just watched, and returns the gradient at the block's input."""
        seen, self._seen, routed, self._routed = self._seen, {}, self._routed, {}
        gradients: dict[Any, Tensor] = {}
        for key, (_, made, *_) in [*seen.items(), *routed.items()]:
            made.register_hook(lambda grad, key=key: gradients.update({key: grad.flatten(0, -2)}))
        earlier = torch.autograd.grad(output, hidden, gradient)[0]
        sizes = squared_lengths(hidden.detach()).flatten()
        self._add(STREAM, (squared_lengths(earlier).flatten() * sizes).sum())
        groups = defaultdict(list)
        for layer in (name for name in seen if name in gradients):
            groups[id(seen[layer][0])].append(layer)
        for layers in groups.values():
            given = seen[layers[0]][0].detach().flatten(0, -2)
            self._record(given, {layer: gradients.pop(layer) for layer in layers})
        for (name, stack), (given, _, ends) in routed.items():
            self._record_experts(name, stack, given, gradients.pop((name, stack)), ends)
        return earlier

    def _record(self, given: Tensor, gradients: dict[str, Tensor]) -> None:
        layers, sizes = tuple(gradients), squared_lengths(given)
        self._sizes[layers].append(sizes)
        for layer, rows in gradients.items():
            self._lengths[layer].append(lengths := squared_lengths(rows))
            self._moment(self._outputs, layer, rows).add(_levelled(rows, lengths))
        wanted = -(-_TOKENS_PER_INPUT * given.shape[1] // _LEAST_TOKENS) * _LEAST_TOKENS
        if count := min(len(given), wanted - self._counted[layers]):
            self._counted[layers] += count
            dtype = devices.autocast_dtype(self._device)
            lengths = torch.stack([self._lengths[layer][-1] for layer in layers]).sum(0)
            factors = hessian.emphasis(sizes, lengths)[:count].to(dtype)
            self._moment(self._inputs, layers, given).add(given[:count].to(dtype) * factors)

    def _record_experts(
        self, name: str, stack: str, given: Tensor, gradients: Tensor, ends: Tensor
    ) -> None:
        """The rows are sorted by expert. Each sum is a product with the mask of its rows."""
        numbers = torch.arange(len(ends), device=ends.device)[:, None]
        mask, sizes = (experts.owners(ends, len(given)) == numbers).float(), squared_lengths(given)
        self._add(f"{name}.{stack}/columns", mask @ given.to(torch.float32, copy=True).square_())
        kinds = _kinds(self._stacks[name], stack)
        for kind, rows in zip(kinds, gradients.chunk(len(kinds), 1), strict=True):
            key, lengths = f"{name}.*.{kind}", squared_lengths(rows)
            self._add(f"{key}/strength", mask @ (lengths * sizes))
            self._add(f"{key}/rows", mask @ rows.to(torch.float32, copy=True).square_())
            levelled = _levelled(rows, lengths)
            if stack == experts.DOWN:
                self._moment(self._outputs, shared_key(name), rows).add(levelled)
            else:
                self._add(f"{key}/outputs", experts.grouped_moments(levelled, levelled, ends))

    def _add(self, key: str, values: Tensor) -> None:
        self._sums[key] = self._sums[key].add_(values) if key in self._sums else values.float()

    def _moment(self, moments: dict[Any, SecondMoment], key: Any, rows: Tensor) -> SecondMoment:
        if key not in moments:
            moments[key] = SecondMoment(rows.shape[1], self._device)
        return moments[key]

    def results(self) -> dict[str, Tensor]:
        """Returns tensors named `LAYER/PART`, and `STREAM`.

        Each layer has `kl`: `kl_by_group` summed over the scored tokens, in one row for
        GPTQ and one for plain rounding. A dense one also has the parts of a `Sensitivity`, and
        `input`, a number that it shares with the layers that read the same.
        """
        results = {STREAM: self._sums[STREAM]}
        for number, layers in enumerate(list(self._inputs)):
            results |= self._of_dense(layers)
            results |= {f"{layer}/input": torch.tensor(number) for layer in layers}
        for name in self._stacks:
            results |= self._of_experts(name, experts.UP) | self._of_experts(name, experts.DOWN)
            moment = self._outputs.pop(shared_key(name)).total()
            results[shared_key(name)] = hessian.triangle(moment.bfloat16())
        return results

    def _of_dense(self, layers: tuple[str, ...]) -> dict[str, Tensor]:
        lengths = {layer: torch.cat(self._lengths[layer]) for layer in layers}
        results = {f"{layer}/tokens": lengths[layer].bfloat16() for layer in layers}
        tokens = int(results[f"{layers[0]}/tokens"].count_nonzero())  # as the rounding will have
        sizes = torch.cat(self._sizes[layers])
        capped = sizes.clamp(max=_MASSIVE * sizes.sort().values[len(sizes) * 9 // 10])
        moment = self._inputs.pop(layers).total()
        columns = shares(moment.diagonal())
        pivots = hessian.of_inputs(moment, tokens).shares()
        del moment
        for layer in layers:
            outputs, weight = self._outputs.pop(layer).total(), self._layers[layer].weight.float()
            results[f"{layer}/outputs"] = hessian.triangle(outputs.bfloat16())
            plain = shares(outputs.diagonal())
            rows = hessian.of_outputs(outputs, tokens, weight).shares()
            scales = folding.column_scales(pivots, plain @ weight.square())
            fed = weight * scales, lengths[layer] @ capped, rows, pivots / scales.square()
            alone = kl_by_group(weight, lengths[layer] @ sizes, plain, columns)
            results[f"{layer}/kl"] = torch.stack([kl_by_group(*fed), alone])
        return results

    def _of_experts(self, name: str, stack: str) -> dict[str, Tensor]:
        module, stacked = self._stacks[name], {}
        kinds = _kinds(module, stack)
        columns = shares(self._sums[f"{name}.{stack}/columns"])
        for kind, weights in zip(kinds, module.stacked(stack).chunk(len(kinds), 1), strict=True):
            key = f"{name}.*.{kind}"
            rows = shares(self._sums[f"{key}/rows"])
            kl = kl_by_group(weights, self._sums[f"{key}/strength"], rows, columns)
            stacked[f"{kind}/kl"] = torch.stack([kl, kl], 1)
            if stack == experts.UP:
                moments = self._sums.pop(f"{key}/outputs").bfloat16()
                stacked[f"{kind}/outputs"] = hessian.triangle(moments)
        return {
            f"{name}.{number}.{key}": part
            for key, parts in devices.on_host(stacked).items()
            for number, part in enumerate(parts)
        }


def _kinds(module: experts.Experts, stack: str) -> list[str]:
    """Returns the names of one expert's layers in that stack."""
    return [name.split(".")[1] for name in module.stacks()[stack][0]]


def _levelled(rows: Tensor, lengths: Tensor) -> Tensor:
    return rows * (lengths.clamp(min=1e-30) ** _GRADIENT_POWER)[:, None].to(rows.dtype)
