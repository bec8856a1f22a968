"""GPTQ for a layer's experts, many at once, each on the tokens that the student routes to it.

An expert is refitted to what it gives in the float model for those same tokens. One with fewer
tokens than it has inputs gets the rest as statistics that its layer's experts share.
"""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from stages.core.model import devices
from stages.core.model.spilling import Spill
from stages.core.pipeline import artifacts
from stages.core.quant.gptq import fisher, hessian, ldlq, recorder
from stages.core.quant.gptq.block_runner import BlockRunner, LayerGroup
from stages.core.quant.grid import Grid, P, require_storable

_MOMENT_ELEMENTS_AT_ONCE = {"cpu": 2**25, "cuda": 2**28}
_SAMPLE = 4  # tokens for each input, in the moment that the experts share

Inputs = Callable[[int], tuple[Tensor, Tensor, Tensor]]  # an expert's, as `_Routing.inputs` gives


def quantize(
    prefix: str,
    group: LayerGroup,
    runners: tuple[BlockRunner, BlockRunner],
    lengths: Tensor,
    measured: Path,
    grids: Mapping[str, Grid[P]],
    spill: Spill,
) -> dict[str, P]:
    """Rounds the group's layers in the second runner, and returns them by their weights' names.

    `lengths` has the gradient's at each position of each batch, and 0 where nothing matters.
    """
    original, student = (runner.experts(group) for runner in runners)
    stack, routing = group.layers[0].rsplit(".", 2)[0], _Routing(group, runners, lengths, spill)
    curvatures, (*ups, down) = fisher.stored(measured, prefix), dict(student[0].named_children())

    def inner(number: int) -> tuple[Tensor, Tensor, Tensor]:
        exact, given, weights = routing.inputs(number)
        with devices.autocast(spill.device):
            return original.gated(number, exact), student.gated(number, given), weights

    def outputs(kind: str, numbers: list[int], targets: Tensor) -> hessian.LDL:
        keys = dict.fromkeys(f"{recorder.owner(f'{stack}.{n}.{kind}')}/outputs" for n in numbers)
        stored = torch.stack([devices.moved(curvatures[key], spill.device) for key in keys])
        tokens = routing.tokens(numbers) if len(keys) == len(numbers) else sum(routing.counts)
        rows = targets if len(keys) == len(numbers) else targets[:1]
        return hessian.of_outputs(hessian.from_triangle(stored).float(), tokens, rows)

    rounded: dict[str, P] = {}
    widest = max(student[0].get_parameter(f"{down}.weight").shape)
    size = max(1, _MOMENT_ELEMENTS_AT_ONCE[spill.device.type] // widest**2)
    for kinds, inputs, shared in [(ups, routing.inputs, routing.shared()), ([down], inner, None)]:
        # The experts are one stack, which has one grid.
        if (grid := grids.get(f"{prefix}.{stack}.0.{kinds[0]}.weight")) is None:
            continue
        for numbers in (part.tolist() for part in torch.arange(len(student)).split(size)):
            layers = [
                [student[n].get_parameter(f"{kind}.weight") for n in numbers] for kind in kinds
            ]
            whole = torch.cat([torch.stack(list(own)) for own in layers], 1)
            require_storable(whole, f"{prefix}.{stack}")
            tokens = routing.tokens(numbers)
            moment, fitted = _refit(whole, numbers, inputs, tokens, shared, f"{prefix}.{stack}")
            targets = fitted.chunk(len(kinds), 1)
            factors = hessian.of_inputs(moment, tokens, ldlq.group_to_keep(grid))
            rows = [outputs(kind, numbers, own) for kind, own in zip(kinds, targets, strict=True)]
            results = ldlq.round_layers(targets, grid, factors, rows)
            for kind, own, result in zip(kinds, layers, results, strict=True):
                for place, (weight, levels) in enumerate(
                    zip(own, result.dequantize(), strict=True)
                ):
                    weight.copy_(levels)
                    name = f"{prefix}.{stack}.{numbers[place]}.{kind}.weight"
                    rounded[name] = result.map(partial(_own_copy, place=place))
    starved = sum(count < widest for count in routing.counts)
    with artifacts.replacing(spill.folder / f"experts.{prefix}.{group.branch}.json") as draft:
        draft.write_text(json.dumps([len(student), starved]))
    return rounded


def counts(folder: Path) -> dict[str, dict[str, int]]:
    """Returns a manifest's entry on the experts that `quantize` has rounded, if there were any."""
    found = [json.loads(file.read_bytes()) for file in folder.glob("experts.*.json")]
    total, starved = (sum(branch[column] for branch in found) for column in (0, 1))
    return {"experts": {"total": total, "too_few_tokens": starved}} if found else {}


class _Routing:
    """Both models' inputs to the experts, and which of them each expert takes in the student."""

    def __init__(
        self, group: LayerGroup, runners: tuple[BlockRunner, ...], lengths: Tensor, spill: Spill
    ) -> None:
        self._device, dtype = spill.device, devices.autocast_dtype(spill.device)
        self._streams = []
        for runner in runners:
            parts, choices = [], []
            for batch in range(len(runner)):
                with devices.autocast(spill.device):
                    given, *choice = runner.routing(group, batch)
                parts.append(spill.keep(given.to(dtype)))
                choices.append(choice)
            home = devices.CPU.device if any(part.is_cpu for part in parts) else spill.device
            self._streams.append(spill.keep(torch.cat([part.to(home) for part in parts])))
        chosen, shares = (torch.cat(parts) for parts in zip(*choices, strict=True))
        lengths = devices.moved(lengths, spill.device).float()
        weights = (
            shares.float().square() * (lengths / lengths.mean().clamp(min=1e-30))[:, None]
        ).flatten()
        count = len(runners[0].experts(group))
        numbers = chosen.flatten().masked_fill(weights == 0, count)  # Those go to no expert.
        order, self.counts = (
            numbers.argsort(stable=True),
            numbers.bincount(minlength=count + 1).tolist(),
        )
        self._rows = (order // chosen.shape[1]).split(self.counts)
        self._weights = weights[order].split(self.counts)
        del self.counts[count]

    def inputs(self, number: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the expert's inputs in the float model and in the student, and their weights."""
        exact, given = (self._taken(stream, self._rows[number]) for stream in self._streams)
        return exact, given, self._weights[number]

    def tokens(self, numbers: list[int]) -> Tensor:
        """Returns how many tokens each of these experts takes."""
        return devices.moved(torch.tensor([self.counts[n] for n in numbers]).float(), self._device)

    def shared(self) -> Tensor:
        """Returns the second moment of a sample of all experts' inputs, with a trace of 1."""
        rows, stream = torch.cat(self._rows[:-1]), self._streams[1]
        sample = self._taken(stream, rows[:: max(1, len(rows) // (_SAMPLE * stream.shape[1]))])
        sample = torch.nn.functional.normalize(sample.float(), dim=1)
        return sample.T @ sample / max(1, len(sample))

    def _taken(self, stream: Tensor, rows: Tensor) -> Tensor:
        return devices.moved(stream[rows.to(stream.device)], self._device)


def _refit(
    weights: Tensor,
    numbers: list[int],
    inputs: Inputs,
    tokens: Tensor,
    shared: Tensor | None,
    place: str,
) -> tuple[Tensor, Tensor]:
    """Returns each expert's moment of inputs, and the weight that best gives the float outputs.

    Within the experts, channels of one number have nothing in common, and nothing is `shared`.
    """
    moments, crosses = [], []
    for number, weight in zip(numbers, weights, strict=True):
        exact, given, lengths = inputs(number)
        factors = hessian.emphasis(hessian.squared_lengths(given), lengths).to(given.dtype)
        missing, given = (exact - given) @ weight.T.to(given.dtype), given * factors
        moments.append(given.T @ given)
        crosses.append(given.T @ missing.mul_(factors))
    moment, cross = torch.stack(moments).float(), torch.stack(crosses).float()
    hessian.require_finite(place, moment, cross)
    width = moment.shape[-1]
    shared = torch.eye(width, device=moment.device) / width if shared is None else shared
    size = moment.diagonal(0, 1, 2).sum(1).clamp(min=1e-30) / tokens.clamp(min=1)  # of one token
    size = torch.where(tokens > 0, size, 1.0)
    moment.addcmul_(((width - tokens).clamp(min=0) * size)[:, None, None], shared)
    return moment, weights + hessian.solved(moment, tokens, cross).mT


def _own_copy(stacked: Tensor, place: int) -> Tensor:
    return stacked[place].clone()
