"""GPTQ for a layer's experts, many at once, each on the tokens that the student routes to it.

An expert is refitted to what it gives in the float model for those same tokens. One with fewer
tokens than it has inputs gets the rest as statistics that its layer's experts share.
"""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, product
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from stages.core.model import devices, experts
from stages.core.model.spilling import Spill
from stages.core.pipeline import artifacts
from stages.core.quant import activations, footprint
from stages.core.quant.gptq import fisher, hessian, ldlq, recorder
from stages.core.quant.gptq.block_runner import BlockRunner, LayerGroup
from stages.core.quant.grid import Grid, P, require_storable

_ROWS_AT_ONCE = {"cpu": 2**12, "cuda": 2**16}
_SAMPLE = 4  # tokens for each input, in the moment that the experts share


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
    original.lay_out(devices.autocast_dtype(spill.device))
    student.lay_out()

    def pieces(kinds: list[str], numbers: range) -> Iterator[_Piece]:
        for piece in routing.pieces(numbers):
            if kinds != ups:
                with devices.autocast(spill.device):
                    exact = original.gated(piece.exact, piece.ends)
                    piece = piece._replace(
                        exact=exact, given=student.gated(piece.given, piece.ends)
                    )
            if largest:
                largest[0] = torch.maximum(largest[0], activations.largest(piece.given))
            yield piece

    def outputs(kind: str, numbers: range, targets: Tensor) -> hessian.LDL:
        tokens: Tensor | int = routing.tokens(numbers)
        keys = [f"{stack}.{number}.{kind}/outputs" for number in numbers]
        if kind == down:
            keys, tokens = [recorder.shared_key(stack)], sum(routing.counts)
            targets = original.stacked(experts.DOWN)[:1].float()
        stored = devices.moved(torch.stack([curvatures[key] for key in keys]), spill.device)
        return hessian.of_outputs(hessian.from_triangle(stored).float(), tokens, targets)

    rounded: dict[str, P] = {}
    largest: list[Tensor] = []  # the largest input of the present stack, if its grid asks for that
    widest = max(student[0].get_parameter(f"{down}.weight").shape)
    size = min(len(student), footprint.EXPERT_MOMENTS[spill.device.type] // widest**2)
    size = max(1, size >> spill.halvings)
    for key, kinds, shared in [(experts.UP, ups, routing.shared()), (experts.DOWN, [down], None)]:
        # The experts are one stack, which has one grid.
        if (grid := grids.get(f"{prefix}.{stack}.0.{kinds[0]}.weight")) is None:
            continue
        largest[:] = [torch.zeros((), device=spill.device)] * grid.needs_calibration
        for start in range(0, len(student), size):
            numbers = range(len(student))[start : start + size]
            weights = student.stacked(key)[start : start + size]  # a view of the layers' own
            require_storable(weights, place := f"{prefix}.{stack}")
            tokens = routing.tokens(numbers)
            moment, fitted = _refit(weights, start, pieces(kinds, numbers), tokens, shared, place)
            targets = fitted.chunk(len(kinds), 1)
            factors = hessian.of_inputs(moment, tokens, ldlq.group_to_keep(grid), grid.vector)
            del moment
            rows = [outputs(kind, numbers, part) for kind, part in zip(kinds, targets, strict=True)]
            results = ldlq.round_layers(targets, grid, factors, rows)
            for kind, part, result in zip(
                kinds, weights.chunk(len(kinds), 1), results, strict=True
            ):
                part.copy_(result.dequantize())
                on_host = result.map(lambda tensor: tensor.cpu())
                for number in numbers:
                    packed = on_host.map(itemgetter(number - start)).map(Tensor.clone)
                    rounded[f"{place}.{number}.{kind}.weight"] = packed
            del fitted, targets, factors, rows
        if largest:  # Some kernels have one range for all experts, which also serves the idle ones.
            most = largest[0].cpu()
            for number, kind in product(range(len(student)), kinds):
                name = f"{prefix}.{stack}.{number}.{kind}.weight"
                rounded[name] = grid.calibrated(rounded[name], most)
        if key == experts.UP:  # They are final, and from now on only multiply.
            student.lay_out(devices.autocast_dtype(spill.device), [key])
    starved = sum(count < widest for count in routing.counts)
    with artifacts.replacing(spill.folder / f"experts.{prefix}.{group.branch}.json") as draft:
        draft.write_text(json.dumps([len(student), starved]))
    return rounded


def counts(folder: Path) -> dict[str, dict[str, int]]:
    """Returns a manifest's entry on the experts that `quantize` has rounded, if there were any."""
    branches = [json.loads(file.read_bytes()) for file in folder.glob("experts.*.json")]
    total, starved = (sum(branch[column] for branch in branches) for column in (0, 1))
    return {"experts": {"total": total, "too_few_tokens": starved}} if branches else {}


class _Piece(NamedTuple):
    """Some rows of the experts' inputs, sorted by expert."""

    exact: Tensor  # in the float model
    given: Tensor  # in the student
    weights: Tensor  # how much each row counts
    ends: Tensor  # of each expert's rows, for all experts of the stack
    experts: range  # the ones that may have any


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
        del self.counts[count]
        self._starts = [0, *accumulate(self.counts)]
        order = order[: self._starts[-1]]
        self._rows, self._weights = order // chosen.shape[1], weights[order]
        self._ends = devices.moved(torch.tensor(self._starts[1:], dtype=torch.int32), spill.device)
        self._size = max(1, min(len(order), _ROWS_AT_ONCE[spill.device.type]) >> spill.halvings)

    def pieces(self, numbers: range) -> Iterator[_Piece]:
        """Yields all inputs of these experts."""
        last = self._starts[numbers.stop]
        for start in range(self._starts[numbers.start], last, self._size):
            stop = min(start + self._size, last)
            exact, given = (self._taken(stream, self._rows[start:stop]) for stream in self._streams)
            ends = self._ends.clamp(start, stop) - start
            busy = range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop))
            yield _Piece(exact, given, self._weights[start:stop], ends, busy)

    def tokens(self, numbers: range) -> Tensor:
        """Returns how many tokens each of these experts takes."""
        return devices.moved(torch.tensor([self.counts[n] for n in numbers]).float(), self._device)

    def shared(self) -> Tensor:
        """Returns the second moment of a sample of all experts' inputs, with a trace of 1."""
        rows, stream = self._rows, self._streams[1]
        sample = self._taken(stream, rows[:: max(1, len(rows) // (_SAMPLE * stream.shape[1]))])
        sample = torch.nn.functional.normalize(sample.float(), dim=1)
        return sample.T @ sample / max(1, len(sample))

    def _taken(self, stream: Tensor, rows: Tensor) -> Tensor:
        return devices.moved(stream[rows.to(stream.device)], self._device)


def _refit(
    weights: Tensor,
    first: int,
    pieces: Iterable[_Piece],
    tokens: Tensor,
    shared: Tensor | None,
    place: str,
) -> tuple[Tensor, Tensor]:
    """Returns each expert's moment of inputs, and the weight that best gives the float outputs.

    `weights` are those of the experts from `first` on. Within the experts, channels of one number
    have nothing in common, and nothing is `shared`.
    """
    count, outputs, width = weights.shape
    moment, cross = (weights.new_zeros(count, width, size) for size in (width, outputs))
    for exact, given, lengths, ends, busy in pieces:
        ends, part = (
            ends[busy.start : busy.stop].clone(),
            slice(busy.start - first, busy.stop - first),
        )
        factors = hessian.emphasis(hessian.squared_lengths(given), lengths).to(given.dtype)
        missing = experts.grouped_product(exact - given, weights[part].to(given.dtype).mT, ends)
        given = given * factors
        moment[part].add_(experts.grouped_moments(given, given, ends))
        cross[part].add_(experts.grouped_moments(given, missing.mul_(factors), ends))
    hessian.require_finite(place, moment, cross)
    shared = torch.eye(width, device=moment.device) / width if shared is None else shared
    size = moment.diagonal(0, 1, 2).sum(1).clamp(min=1e-30) / tokens.clamp(min=1)  # of one token
    size = torch.where(tokens > 0, size, 1.0)
    moment.addcmul_(((width - tokens).clamp(min=0) * size)[:, None, None], shared)
    return moment, weights + hessian.solved(moment, tokens, cross).mT
