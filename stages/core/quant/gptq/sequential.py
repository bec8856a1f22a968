"""GPTQ through the whole model: layer after layer, each making up for those before it.

A layer is fitted on the inputs that the quantized layers before it give, to the outputs that it
has in the float model. Tokens count by how much the predictions depend on them.
"""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from stages.core.errors import UserError
from stages.core.model import blocks, devices
from stages.core.model.spilling import Spill
from stages.core.quant.gptq import fisher, folding, hessian, ldlq, routed
from stages.core.quant.gptq.block_runner import BlockRunner, LayerGroup
from stages.core.quant.gptq.fisher import Sensitivity
from stages.core.quant.gptq.folding import Fold, Folds
from stages.core.quant.gptq.hessian import SecondMoment
from stages.core.quant.grids import Grid, Rounded
from stages.core.quant.tensor import Scheme

_STREAMS = ("float", "quantized")  # the hidden states of the two models, before each block


@dataclass(frozen=True)
class RoundedBlock:
    """A block's new weights, by their names in the model."""

    matrices: dict[str, Rounded] = field(default_factory=dict)
    vectors: dict[str, Tensor] = field(default_factory=dict)  # with column scales folded in


@torch.no_grad()
def round_blocks(
    stack: blocks.Stack,
    measured: Path,
    schemes: dict[str, Scheme],
    folds: Mapping[str, Folds],
    spill: Spill,
    save: Callable[[str, RoundedBlock], None],
    done: int = 0,
) -> None:
    """Rounds the linear layers of each block, and calls `save` with its name and result.

    `measured` is what `fisher.measure` wrote. The first `done` blocks were saved by an earlier call
    with the same `spill`. The model is left as it was.
    """
    count = len(stack.blocks)
    streams = [spill.restore(f"{kind}.{done}") for kind in _STREAMS]
    if not all(streams):
        done, streams = 0, [stack.inputs, stack.inputs]
    numbers = range(done, count)
    for number in tqdm(numbers, desc="gptq: rounding", unit="block", initial=done, total=count):
        block = stack.blocks[number]
        with (
            devices.tensor_cores(),
            closing(BlockRunner(block, streams[0], spill)) as original,
            closing(BlockRunner(block, streams[1], spill)) as student,
        ):
            own = folds.get(block.name, {})
            result = _round_block(block, original, student, measured, schemes, own, spill)
            with devices.rough_products(spill.device):
                streams = [
                    spill.store(f"{kind}.{number + 1}", map(one.output, range(len(one))))
                    for kind, one in zip(_STREAMS, (original, student), strict=True)
                    if number + 1 < count
                ]
        save(block.name, result)
        for kind in _STREAMS:
            spill.remove(f"{kind}.{number}")


def _round_block(
    block: blocks.Block,
    original: BlockRunner,
    student: BlockRunner,
    measured: Path,
    schemes: dict[str, Scheme],
    folds: Folds,
    spill: Spill,
) -> RoundedBlock:
    """The student's weights stay without column scales, so that its inputs match the original's."""
    result, counts = RoundedBlock(), torch.ones(0, dtype=torch.bool)
    for group in original.groups():
        if group.routed:
            result.matrices.update(
                routed.quantize(block.name, group, student, counts, schemes, spill)
            )
            continue
        found = fisher.read(measured, block, group.layers)
        if group.ends_branch and group.layers[0] in found:
            counts = found[group.layers[0]].tokens > 0  # the tokens that matter after it
        names = {layer: f"{block.name}.{layer}.weight" for layer in group.layers}
        if not (chosen := {one: schemes[name] for one, name in names.items() if name in schemes}):
            continue
        fold = folds.get(tuple(chosen))
        source = f"{block.name}.{fold.source}.weight" if fold else ""
        if fold and original.module.get_submodule(fold.source).weight.ndim == 2:
            fold = fold if source in result.matrices else None
        rounded, scales = _round_group(group, original, student, found, chosen, fold)
        result.matrices.update({names[layer]: one.cpu() for layer, one in rounded.items()})
        if fold:
            vectors = fold.vectors(original.module, scales).items()
            result.vectors.update({f"{block.name}.{key}": one.cpu() for key, one in vectors})
        if fold and (before := result.matrices.get(source)):
            step = before.grid.step * fold.factors(before.codes, scales).cpu()[:, None, None]
            result.matrices[source] = replace(before, grid=Grid(step, before.grid.low))
    return result


def _round_group(
    group: LayerGroup,
    original: BlockRunner,
    student: BlockRunner,
    found: dict[str, Sensitivity],
    schemes: dict[str, Scheme],
    fold: Fold | None,
) -> tuple[dict[str, Rounded], Tensor]:
    """Rounds the student's layers in `schemes`. Returns them, and their columns' scales."""
    weights = {layer: student.module.get_parameter(f"{layer}.weight") for layer in schemes}
    whole = torch.cat(list(weights.values()))
    lengths = torch.stack([found[layer].tokens for layer in schemes]).sum(0, dtype=torch.float32)
    tokens = int(lengths.count_nonzero())
    moment, fitted = _refit(group, original, student, whole, lengths.to(whole), tokens)
    targets = dict(zip(schemes, fitted.split([len(one) for one in weights.values()]), strict=True))
    del whole, fitted

    rounded: dict[str, Rounded] = {}
    scales = moment.new_ones(len(moment))
    for scheme in sorted(set(schemes.values()), key=lambda one: (one.bits, one.group_size)):
        layers = [layer for layer, own in schemes.items() if own == scheme]
        inputs = hessian.of_inputs(moment, tokens, ldlq.group_to_keep(scheme))
        outputs = [
            hessian.of_outputs(found[layer].outputs.to(moment), tokens, targets[layer])
            for layer in layers
        ]
        if fold and not rounded:  # The scales serve all the layers with the fewest bits.
            served = [layer for layer, own in schemes.items() if own.bits == scheme.bits]
            rows = {layer: found[layer].outputs.diagonal().to(moment) for layer in served}
            sizes = torch.stack([rows[one] @ targets[one].square() for one in served]).sum(0)
            scales = folding.column_scales(fold.shared(inputs.pivots), fold.shared(sizes))
        scaled = [targets[layer].mul_(scales) for layer in layers]
        results = ldlq.round_layers(scaled, scheme, inputs.divided(scales), outputs)
        for layer, result in zip(layers, results, strict=True):
            student.set_weight(layer, result.weight().div_(scales))
            rounded[layer] = result
    return rounded, scales


def _refit(
    group: LayerGroup,
    original: BlockRunner,
    student: BlockRunner,
    weight: Tensor,
    lengths: Tensor,
    tokens: int,
) -> tuple[Tensor, Tensor]:
    """The second moment of the student's inputs, and the weight that best turns them into the
    float model's outputs. A layer that adds to the residual stream also mends the stream's drift.
    """
    moment = SecondMoment(weight.shape[1], weight.device)
    narrows = group.adds_to_stream or len(weight) < weight.shape[1]
    cross = weight.new_zeros(weight.shape[1], len(weight) if narrows else weight.shape[1])
    lengths = lengths / lengths.mean().clamp(min=1e-30)
    rough = devices.rough_dtype(weight.device)
    turn = weight.T.to(rough).contiguous() if narrows else None
    for batch in range(len(original)):
        with devices.rough_products(weight.device):
            given = student.input_of(group, batch, final=False)
            missing = (original.input_of(group, batch, final=True) - given).to(rough)
        if turn is not None:  # The product with `weight` is cheaper before the sum than after it.
            missing = missing @ turn
        if group.adds_to_stream:
            drift = original.stream_before(group, batch) - student.stream_before(group, batch)
            missing.add_(drift, alpha=1 / group.gain)
        own, lengths = lengths[: len(given)], lengths[len(given) :]
        factors = hessian.emphasis(hessian.squared_lengths(given), own).to(rough)
        moment.add(given := given.to(rough) * factors)
        cross.add_(given.T @ missing.mul_(factors))

    total = moment.total()
    del moment
    if not (total.isfinite().all() & cross.isfinite().all()):
        raise UserError(
            f"the inputs or gradients of {group.layers[0]} are not finite on the calibration data. "
            "Check the model's weights for NaN or infinity."
        )
    shift = hessian.solved(total, tokens, cross)
    return total, weight + (shift.T if narrows else weight @ shift.T)
