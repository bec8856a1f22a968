"""GPTQ for experts: each is rounded on the tokens that the quantized model routes to it.

The float model may route a token elsewhere, so there is no refit to its outputs. An expert with
fewer tokens than it has inputs gets the rest as statistics that its layer's experts share.
"""

import json
from collections.abc import Callable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stages.core.base import artifacts
from stages.core.model import blocks, devices, structure, wrappers
from stages.core.model.spilling import Spill
from stages.core.quant.gptq import hessian, ldlq
from stages.core.quant.gptq.block_runner import BlockRunner, LayerGroup
from stages.core.quant.grid import Grid, P, require_storable


def quantize(
    prefix: str,
    group: LayerGroup,
    student: BlockRunner,
    matters: Tensor,
    grids: Mapping[str, Grid[P]],
    spill: Spill,
) -> dict[str, P]:
    """Rounds the group's layers in the student, and returns them by their weights' names.

    `matters` is false for each position of each batch that is padding, or of no consequence.
    """
    inputs = _inputs(group, student, matters, spill)

    def run(batches: list[Any]) -> None:
        for given in batches:
            student.branch(group)(*wrappers.map_tensors(lambda part: part.to(spill.device), given))

    layers: dict[str, dict[int, Any]] = {}
    for name in group.layers:
        kind, number = structure.kind_and_number(name)
        layers.setdefault(kind, {})[number] = student.module.get_submodule(name)
    rounded, starved = {}, set()
    for depth, kinds in enumerate(_by_input(layers, lambda: run(inputs[:1]))):
        moments, tokens = _moments(layers[kinds[0]], lambda: run(inputs))
        summed = reduce(torch.add, (moment.total() for moment in moments.values()))
        hessian.require_finite(f"{prefix}.{kinds[0]}", summed)
        shared = summed / max(1, sum(tokens.values()))
        if depth:  # Within the experts, channels of one number have only their size in common.
            shared = shared.diagonal().mean() * torch.eye(len(shared), device=shared.device)
        for number, count in tokens.items():
            if lacking := max(0, len(shared) - count):
                starved.add(number)
            moment = moments.pop(number).total() + lacking * shared
            names = [f"{prefix}.{kind.replace('*', str(number))}.weight" for kind in kinds]
            if grid := grids.get(names[0]):  # They are one stack, and so have the same grid.
                weights = [layers[kind][number].weight for kind in kinds]
                factors = hessian.of_inputs(moment, count, ldlq.group_to_keep(grid))
                results = ldlq.round_layers(weights, grid, factors)
                for name, weight, result in zip(names, weights, results, strict=True):
                    require_storable(weight, name)
                    weight.copy_(result.dequantize())
                    rounded[name] = result.map(Tensor.cpu)
    with artifacts.replacing(spill.folder / f"experts.{prefix}.{group.branch}.json") as draft:
        draft.write_text(json.dumps([len(tokens), len(starved)]))
    return rounded


def counts(folder: Path) -> dict[str, dict[str, int]]:
    """Returns a manifest's entry on the experts that `quantize` has rounded, if there were any."""
    found = [json.loads(file.read_bytes()) for file in folder.glob("experts.*.json")]
    total, starved = (sum(branch[column] for branch in found) for column in (0, 1))
    return {"experts": {"total": total, "too_few_tokens": starved}} if found else {}


def _inputs(group: LayerGroup, student: BlockRunner, matters: Tensor, spill: Spill) -> list[Any]:
    """Returns the branch's arguments for each batch. It takes each token alone, so some can go."""
    found = []
    for batch in range(len(student)):
        with devices.cpu_autocast(spill.device):
            given = student.branch_inputs(group, batch)
        count = given[0].shape[:-1].numel()
        own, matters = matters[:count], matters[count:]
        rows = own.nonzero()[:, 0] if own.any() else torch.arange(count)

        def kept(part: Tensor, rows: Tensor = rows) -> Tensor:
            chosen = part.flatten(0, -2)[rows]
            chosen = chosen.float() if chosen.is_floating_point() else chosen
            return spill.keep(chosen[None] if part.ndim == 3 else chosen)

        found.append(wrappers.map_tensors(kept, given))
    return found


def _by_input(layers: dict[str, dict[int, Any]], run: Callable[[], None]) -> list[tuple[str, ...]]:
    """Returns an expert's kinds of layer in the order of use, grouped by their input."""
    every = {f"{n} {kind}": layer for kind, own in layers.items() for n, layer in own.items()}
    groups = blocks.by_input(every, run)
    return list(dict.fromkeys(tuple(key.partition(" ")[2] for key in keys) for keys in groups))


def _moments(
    layers: dict[int, nn.Linear], run: Callable[[], None]
) -> tuple[dict[int, hessian.SecondMoment], dict[int, int]]:
    """Returns the second moment of each expert's inputs, and the number of its tokens."""
    moments = {
        n: hessian.SecondMoment(layer.in_features, layer.weight.device)
        for n, layer in layers.items()
    }
    tokens = dict.fromkeys(layers, 0)

    def see(key: str, given: Tensor | None, _: Tensor) -> None:
        assert given is not None
        moments[int(key)].add(rows := given.flatten(0, -2))
        tokens[int(key)] += len(rows)

    with blocks.forward_hooks({str(n): layer for n, layer in layers.items()}, see):
        run()
    return moments, tokens
