"""Rewrites a block before it is rounded, so that it computes the same and rounds better.

Some grids cannot take a factor once a row is rounded, so their column scales are chosen here, on a
sample, for all of a block's layers at once. Where the runtime also rounds a layer's inputs, the
scales serve both sides. The MLP's channels are dealt into groups so that costly ones do not meet.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stages.core.model import blocks, devices, forward, streaming, structure
from stages.core.model.spilling import Spill
from stages.core.quant.gptq import fisher, folding, hessian
from stages.core.quant.gptq.fisher import Sensitivity
from stages.core.quant.gptq.folding import Folds
from stages.core.quant.grid import Grid

_LEAST_TOKENS, _TOKENS_PER_INPUT = 4096, 2
# How far the scales go from the weights' best ones to the inputs', from single layers' errors.
_INPUTS_SHARE = 0.6
_FINE_BITS = 8  # Such a grid gains nothing.
_TOLERANCE = 1e-3


@dataclass
class Balance:
    """What changes in a block. Each dictionary is by the name of a layer or a vector in it."""

    columns: dict[str, Tensor] = field(default_factory=dict)  # factors
    rows: dict[str, Tensor] = field(default_factory=dict)
    vectors: dict[str, Tensor] = field(default_factory=dict)  # the new norms and biases
    column_order: dict[str, Tensor] = field(default_factory=dict)  # after the factors
    row_order: dict[str, Tensor] = field(default_factory=dict)

    def apply(self, block: nn.Module) -> dict[str, Tensor]:
        """Changes the block's weights in place. Returns the vectors among those that changed."""
        vectors = dict(self.vectors)
        for key, weight in block.named_parameters():
            layer = key.rpartition(".")[0]
            if key in vectors:
                weight.copy_(vectors[key])
            if weight.ndim == 2 and layer in self.columns:
                weight.mul_(self.columns[layer])
            if weight.ndim == 2 and layer in self.rows:
                weight.mul_(self.rows[layer][:, None])
            if weight.ndim == 2 and layer in self.column_order:
                weight.copy_(weight[:, self.column_order[layer]])
            if layer in self.row_order:
                weight.copy_(weight[self.row_order[layer]])
                vectors |= {key: weight.clone()} if weight.ndim == 1 else {}
        return vectors

    def of_outputs(self, layer: str, measured: Sensitivity) -> Sensitivity:
        """Returns what would have been measured at the changed layer's outputs."""
        moment = measured.outputs
        if (factors := self.rows.get(layer)) is not None:
            moment = moment / factors / factors[:, None]
        if (order := self.row_order.get(layer)) is not None:
            moment = hessian.permuted(moment, order, order)
        return Sensitivity(measured.tokens, moment)


def find(
    block: blocks.Block,
    inputs: list[Tensor],
    measured: Path,
    grids: Mapping[str, Grid[Any]],
    folds: Folds,
    spill: Spill,
) -> Balance:
    """`grids` has the layers that will be rounded, and `inputs` are the float model's."""
    module, balance = streaming.copy_of(block.module, spill.device), Balance()
    stored = dict(block.module.named_parameters())
    sensitivities = fisher.read(measured, block, [n for g in folds for n in g], spill.device)
    wanted = {
        layers: fold
        for layers, fold in folds.items()
        if all(layer in grids and layer in sensitivities for layer in layers)
        and grids[layers[0]].bits < _FINE_BITS
        and (fold.source in grids or stored[f"{fold.source}.weight"].ndim == 1)
    }
    moments = _moments(module, block, inputs, list(wanted), sensitivities, spill) if wanted else {}
    for layers, (moment, squares, tokens) in moments.items():
        fold, grid = wanted[layers], grids[layers[0]]
        hessian.require_finite(layers[0], moment)
        pivots = hessian.of_inputs(moment, tokens, grid.group_size).pivots
        sizes, slopes = torch.stack([_costs(module, n, sensitivities[n]) for n in layers]).sum(0)
        scales = folding.column_scales(fold.shared(pivots), fold.shared(sizes))
        if grid.rounds_inputs:
            typical = (fold.shared(moment.diagonal()) * fold.shared(squares)).sqrt()
            for_inputs = folding.input_scales(typical, fold.shared(slopes))
            scales = scales ** (1 - _INPUTS_SHARE) * for_inputs**_INPUTS_SHARE
        source = module.get_parameter(f"{fold.source}.weight")
        if source.ndim == 1:  # The scales give way, so that the file holds the norm exactly.
            scales = fold.exact(source, scales, stored[f"{fold.source}.weight"].dtype)
        else:
            balance.rows[fold.source] = fold.factors(source, scales)
        balance.columns |= dict.fromkeys(layers, scales)
        for key, vector in fold.vectors(module, scales).items():
            balance.vectors[key] = vector.to(stored[key].dtype).to(vector.dtype)
        if source.ndim == 2 and len(layers) == 1:
            dealt = _reordering(module, layers[0], _dealt(pivots * sizes, grid.group_size))
            if dealt.row_order.keys() <= grids.keys() and _holds(dealt, block, module, spill):
                balance.column_order |= dealt.column_order
                balance.row_order |= dealt.row_order
    return balance


def _moments(
    module: nn.Module,
    block: blocks.Block,
    inputs: list[Tensor],
    groups: list[tuple[str, ...]],
    sensitivities: Mapping[str, Sensitivity],
    spill: Spill,
) -> dict[tuple[str, ...], tuple[Tensor, Tensor, int]]:
    """Returns for each group its inputs' moment, their plain squares, and all its tokens."""
    readers = {layers[0]: module.get_submodule(layers[0]) for layers in groups}
    widths = {name: layer.get_parameter("weight").shape[1] for name, layer in readers.items()}
    counts = [hidden.shape[:2].numel() for hidden in inputs]
    stride = max(1, sum(counts) // max(_LEAST_TOKENS, _TOKENS_PER_INPUT * max(widths.values())))
    lengths = {
        g[0]: torch.stack([sensitivities[n].tokens for n in g]).float().sum(0) for g in groups
    }
    moments = {name: hessian.SecondMoment(width, spill.device) for name, width in widths.items()}
    squares = {name: torch.zeros(width, device=spill.device) for name, width in widths.items()}
    seen: dict[str, Any] = {}
    for batch in range(0, len(inputs), stride):
        with (
            blocks.forward_hooks(readers, lambda name, given, _: seen.update({name: given})),
            devices.autocast(spill.device),
        ):
            block.calls[batch](module, spill.use(inputs[batch]))
        for name, given in seen.items():
            rows = given.flatten(0, -2).float()
            shares = lengths[name].split(counts)[batch] / lengths[name].mean().clamp(min=1e-30)
            shares = devices.moved(shares, spill.device)
            moments[name].add(rows * hessian.emphasis(hessian.squared_lengths(rows), shares))
            squares[name] += (shares > 0).float() @ rows.square()
    return {
        g: (moments[g[0]].total(), squares[g[0]], int(lengths[g[0]].count_nonzero()))
        for g in groups
    }


def _costs(module: nn.Module, layer: str, measured: Sensitivity) -> Tensor:
    """Returns for each column its squared weights, and the squared gradient at its input."""
    weight, outputs = module.get_parameter(f"{layer}.weight"), measured.outputs.float()
    strength = float(measured.tokens.float().sum()) / outputs.trace().clamp(min=1e-30)
    sizes, slopes = outputs.diagonal() @ weight.square(), (outputs @ weight).mul_(weight).sum(0)
    return strength * torch.stack([sizes, slopes])


def _dealt(costs: Tensor, group_size: int) -> Tensor:
    """Returns an order of the channels: sorted by cost, and dealt to the groups to and fro."""
    rounds = costs.argsort(stable=True).view(group_size, -1).clone()
    rounds[1::2] = rounds[1::2].flip(1)
    return rounds.T.flatten()


def _reordering(module: nn.Module, layer: str, order: Tensor) -> Balance:
    """Moves the layer's columns, and with them the rows of the other layers beside it."""
    parent, dealt = layer.rpartition(".")[0], Balance(column_order={layer: order})
    for name, other in structure.dense(module).items():
        is_beside = name != layer and name.rpartition(".")[0] == parent
        if is_beside and other.out_features % len(order) == 0:  # A fused one has two halves.
            starts = range(0, other.out_features, len(order))
            dealt.row_order[name] = torch.cat([start + order for start in starts])
    return dealt


def _holds(balance: Balance, block: blocks.Block, module: nn.Module, spill: Spill) -> bool:
    """Whether the block computes the same in that order, as an MLP does and attention does not."""
    (call, hidden), outputs = block.trial, []
    undone = Balance(
        column_order={name: order.argsort() for name, order in balance.column_order.items()},
        row_order={name: order.argsort() for name, order in balance.row_order.items()},
    )
    for change in (balance, undone):
        change.apply(module)
        outputs.append(call(module, spill.use(hidden)) - spill.use(hidden))
    return forward.relative_error(*outputs) < _TOLERANCE
