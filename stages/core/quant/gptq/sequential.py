"""GPTQ through the whole model: layer after layer, each making up for those before it.

A layer is fitted on the inputs that the quantized layers before it give, to the outputs that it
has in the float model. Tokens count by how much the predictions depend on them.

Inputs stay exact here even if the runtime rounds them. That noise is new for each token, so the
fit cannot make up for it, and would only learn it by heart.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from operator import attrgetter
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from stages.core.model import blocks, devices, structure
from stages.core.model.spilling import Spill
from stages.core.quant import activations, footprint
from stages.core.quant.gptq import balancing, fisher, folding, hessian, ldlq, routed
from stages.core.quant.gptq.balancing import Balance
from stages.core.quant.gptq.block_runner import BlockRunner, LayerGroup
from stages.core.quant.gptq.fisher import Sensitivity
from stages.core.quant.gptq.folding import Fold, Folds
from stages.core.quant.gptq.hessian import SecondMoment
from stages.core.quant.grid import Grid, P, joined, require_storable

_SAVED = "streams"  # the hidden states of the float and the quantized model, before a block
_ELEMENTS_AT_ONCE = {"cpu": 2**21, "cuda": 2**27}
_BYTES = 128  # for an element while it is rounded, with plenty to spare
_LONGEST_DRIFT = 3.0  # that a layer is asked to mend, in medians of its batch


@torch.no_grad()
def round_blocks(
    stack: blocks.Stack,
    measured: Path,
    grids: Mapping[str, Grid[P]],
    folds: Mapping[str, Folds],
    spill: Spill,
    done: int = 0,
) -> Iterator[tuple[str, dict[str, P], dict[str, Tensor]]]:
    """Yields each block's name, its rounded matrices, and the vectors that column scales change.

    `measured` is what `fisher.measure` wrote. The first `done` blocks came from an earlier call
    with the same `spill`, and it goes on from the last save among them. The model stays as it was,
    but `stack` lets go of its inputs.
    """
    count, done = len(stack.blocks), max((n for n in spill.saved(_SAVED) if n <= done), default=0)
    streams = spill.restore(_SAVED, done) if done else []
    spill.reserve(footprint.working_bytes(stack, spill.device))

    def step(block: blocks.Block) -> tuple[dict[str, P], dict[str, Tensor], list[list[Tensor]]]:
        inputs = [stack.rebatched(stream, spill.keep) for stream in streams] or [stack.inputs] * 2
        block_folds, balance = folds.get(block.name, {}), Balance()
        names = {layer: f"{block.name}.{layer}.weight" for layer in structure.dense(block.module)}
        dense = {layer: grids[name] for layer, name in names.items() if name in grids}
        if not all(grid.takes_factors for grid in dense.values()):
            with devices.tensor_cores():
                balance = balancing.find(block, inputs[0], measured, dense, block_folds, spill)
            block_folds = {}
        with (
            devices.tensor_cores(),
            closing(BlockRunner(block, inputs[0], spill)) as original,
            closing(BlockRunner(block, inputs[1], spill)) as student,
        ):
            runners = original, student
            result = _round_block(block, runners, measured, grids, block_folds, balance, spill)
            is_last = block is stack.blocks[-1]
            return *result, [] if is_last else [original.outputs(), student.outputs()]

    for number in tqdm(range(done, count), "rounding", count, initial=done, unit="block"):
        block = stack.blocks[number]
        matrices, vectors, streams = spill.within_memory(partial(step, block), stack.halve)
        stack.inputs = []
        yield block.name, matrices, vectors
        del matrices, vectors
        if streams and spill.save_if_due(_SAVED, number + 1, *streams):
            spill.remove(_SAVED, *range(number + 1))


def _round_block(
    block: blocks.Block,
    runners: tuple[BlockRunner, BlockRunner],
    measured: Path,
    grids: Mapping[str, Grid[P]],
    folds: Folds,
    balance: Balance,
    spill: Spill,
) -> tuple[dict[str, P], dict[str, Tensor]]:
    """Both models get the `balance`, and neither the scales of `folds`, so their inputs match."""
    original, student = runners
    matrices: dict[str, P] = {}
    balance.apply(original.module)
    vectors = {f"{block.name}.{key}": v for key, v in balance.apply(student.module).items()}
    lengths = torch.ones(0)  # of the gradient at each token, after the latest branch
    for group in original.groups():
        if group.routed:
            matrices |= routed.quantize(block.name, group, runners, lengths, measured, grids, spill)
            continue
        sensitivities = fisher.read(measured, block, group.layers, spill.device)
        sensitivities = {n: balance.of_outputs(n, s) for n, s in sensitivities.items()}
        if group.ends_branch and group.layers[0] in sensitivities:
            lengths = sensitivities[group.layers[0]].tokens
        names = {layer: f"{block.name}.{layer}.weight" for layer in group.layers}
        if not (chosen := {layer: grids[name] for layer, name in names.items() if name in grids}):
            continue
        fold = folds.get(tuple(chosen))
        source = f"{block.name}.{fold.source}.weight" if fold else ""
        if fold and original.module.get_submodule(fold.source).weight.ndim == 2:
            fold = fold if source in matrices else None
        rounded, scales = _round_group(group, original, student, sensitivities, chosen, fold)
        matrices |= {names[layer]: packed for layer, packed in rounded.items()}
        if fold:
            folded = fold.vectors(original.module, scales).items()
            vectors |= {f"{block.name}.{key}": vector for key, vector in folded}
        if fold and (before := matrices.get(source)):
            matrices[source] = before.rescaled(fold.factors(before.scales, scales))
    return matrices, vectors


def _round_group(
    group: LayerGroup,
    original: BlockRunner,
    student: BlockRunner,
    sensitivities: dict[str, Sensitivity],
    grids: Mapping[str, Grid[P]],
    fold: Fold | None,
) -> tuple[dict[str, P], Tensor]:
    """Rounds the student's layers in `grids`. Returns them, and their columns' scales."""
    weights = {layer: student.module.get_parameter(f"{layer}.weight") for layer in grids}
    whole = torch.cat(list(weights.values()))
    require_storable(whole, " or ".join(grids))
    lengths = torch.stack([sensitivities[layer].tokens for layer in grids]).sum(
        0, dtype=torch.float32
    )
    tokens = int(lengths.count_nonzero())
    moment, fitted, largest = _refit(
        group, original, student, whole, devices.moved(lengths, whole.device), tokens
    )
    targets = dict(zip(grids, fitted.split(list(map(len, weights.values()))), strict=True))
    del whole, fitted

    rounded: dict[str, P] = {}
    scales = moment.new_ones(len(moment))
    for grid in sorted(dict.fromkeys(grids.values()), key=attrgetter("bits", "group_size")):
        layers = [layer for layer, other in grids.items() if other == grid]
        inputs = hessian.of_inputs(moment, tokens, ldlq.group_to_keep(grid), grid.vector)
        outputs = [
            hessian.of_outputs(sensitivities[layer].outputs.to(moment), tokens, targets[layer])
            for layer in layers
        ]
        if fold and not rounded:  # The scales serve all the layers with the fewest bits.
            served = [layer for layer, other in grids.items() if other.bits == grid.bits]
            rows = {layer: sensitivities[layer].outputs.diagonal().to(moment) for layer in served}
            sizes = torch.stack([rows[n] @ targets[n].square() for n in served]).sum(0)
            scales = folding.column_scales(fold.shared(inputs.pivots), fold.shared(sizes))
        scaled = [targets[layer].mul_(scales) for layer in layers]
        inputs = inputs.divided(scales)
        results = ldlq.round_layers(scaled, grid, inputs, outputs)
        for layer, result in zip(layers, results, strict=True):
            student.set_weight(layer, result.dequantize().div_(scales))
            rounded[layer] = grid.calibrated(result, largest)
    return rounded, scales


def _refit(
    group: LayerGroup,
    original: BlockRunner,
    student: BlockRunner,
    weight: Tensor,
    lengths: Tensor,
    tokens: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the second moment of the student's inputs, the weight that best turns them into the
    float model's outputs, and the largest of them.

    A layer that adds to the residual stream also mends the stream's drift.
    """
    moment, largest = SecondMoment(weight.shape[1], weight.device), weight.new_zeros(())
    narrows = group.adds_to_stream or len(weight) < weight.shape[1]
    cross = weight.new_zeros(weight.shape[1], len(weight) if narrows else weight.shape[1])
    lengths = lengths / lengths.mean().clamp(min=1e-30)
    dtype = devices.autocast_dtype(weight.device)
    # Only fp32 is fine enough to sum the float outputs, and take the student's off the sums.
    whole_outputs = group.adds_to_stream and dtype == torch.float32 and weight.is_cpu
    transposed = weight.T.to(dtype).contiguous() if narrows and not whole_outputs else None
    for batch in range(len(original)):
        with devices.autocast(weight.device):
            given = student.input_of(group, batch, final=False)
            exact = original.input_of(group, batch, final=True)
        largest = torch.maximum(largest, activations.largest(given))
        missing = original.branch_output(group, batch) if whole_outputs else exact - given
        missing = missing.to(dtype)
        if transposed is not None:  # This product is cheaper before the sum than after it.
            missing = missing @ transposed
        batch_lengths, lengths = lengths[: len(given)], lengths[len(given) :]
        if group.adds_to_stream:
            drift = original.stream_before(group, batch) - student.stream_before(group, batch)
            missing.add_(_capped(drift, batch_lengths > 0), alpha=1 / group.gain)
        factors = hessian.emphasis(hessian.squared_lengths(given), batch_lengths).to(dtype)
        moment.add(given := given.to(dtype) * factors)
        hessian.add_product(cross, given, missing.mul_(factors))

    total = moment.total()
    if whole_outputs:
        cross.addmm_(total, weight.T, alpha=-1)
    hessian.require_finite(group.layers[0], total, cross)
    shift = hessian.solved(total, tokens, cross)
    return total, weight + (shift.T if narrows else weight @ shift.T), largest


def _capped(drift: Tensor, counted: Tensor) -> Tensor:
    """Shortens the rows that are long beside the `counted` ones, in place.

    A few tokens, such as the first, have a stream a hundred times as long as the others', and drift
    as much more. The norms take that away, but a fit that tried to would spoil all other tokens.
    """
    lengths = hessian.squared_lengths(drift).sqrt_()
    usual = lengths.where(counted, torch.nan).nanmedian(0).values.nan_to_num()
    shares = (_LONGEST_DRIFT * usual / lengths.clamp(min=1e-30)).clamp_(max=1)
    return drift.mul_(shares[:, None])


def round_head(weight: Tensor, grid: Grid[P], measured: Path, device: torch.device) -> P:
    """Returns the head's weight rounded with error feedback, on the host."""
    require_storable(weight, "the head")
    moment, tokens = fisher.head_inputs(measured)
    inputs = hessian.of_inputs(moment.to(device), tokens, ldlq.group_to_keep(grid), grid.vector)
    parts, elements = [], min(_ELEMENTS_AT_ONCE[device.type], devices.free_bytes(device) // _BYTES)
    for rows in weight.split(max(1, elements // weight.shape[1])):
        with devices.tensor_cores():
            (rounded,) = ldlq.round_layers([rows.to(device).float()], grid, inputs)
        parts.append(rounded.map(Tensor.cpu))
    return joined(parts)
