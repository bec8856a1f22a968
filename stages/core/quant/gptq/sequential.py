"""GPTQ through the whole model: layer after layer, each making up for those before it.

A layer is fitted on the inputs that the quantized layers before it give, to the outputs that it
has in the float model. Tokens count by how much the predictions depend on them.
"""

from collections.abc import Callable
from contextlib import closing

import torch
from torch import Tensor
from tqdm import tqdm

from stages.core.base.errors import UserError
from stages.core.model import blocks, devices
from stages.core.model.heads import Head
from stages.core.model.spilling import Spill
from stages.core.quant import grids
from stages.core.quant.gptq import fisher, hessian, ldlq, routed
from stages.core.quant.gptq.block_runner import BlockRunner, LayerGroup
from stages.core.quant.gptq.fisher import Sensitivity
from stages.core.quant.gptq.hessian import SecondMoment
from stages.core.quant.grids import Rounded
from stages.core.quant.layouts import Layout
from stages.core.quant.tensor import Scheme

_STREAMS = ("float", "quantized")  # the hidden states of the two models, before each block

# Each damping is a share of the mean diagonal. The values come from runs on validation text.
_INPUT_DAMPING = 0.03
_OUTPUT_DAMPING = 0.3
_FIT_DAMPING = 0.03
_FIT_SHARE = 0.5  # of the way to the least-squares fit; the whole way overfits
_TOKEN_POWER = 0.75  # below 1, since one random gradient gives a noisy length


@torch.no_grad()
def round_blocks(
    stack: blocks.Stack,
    head: Head,
    schemes: dict[str, Scheme],
    seed: int,
    spill: Spill,
    save: Callable[[str, dict[str, Rounded]], None],
    done: int = 0,
) -> None:
    """Rounds the 4-bit linear layers of each block, and calls `save` with its name and result.

    The first `done` blocks were saved by an earlier call with the same folder. The model is left
    as it was.
    """
    count = len(stack.blocks)
    streams = [spill.restore(f"{kind}.{done}") for kind in _STREAMS]
    with devices.tensor_cores():
        if not all(streams):
            done, streams = 0, [stack.inputs, stack.inputs]
            fisher.measure(stack, head, spill.folder, seed)
        numbers = range(done, count)
        for number in tqdm(numbers, desc="gptq: rounding", unit="block", initial=done, total=count):
            block = stack.blocks[number]
            rounded: dict[str, Rounded] = {}
            found = fisher.read(spill.folder, block)
            with (
                closing(BlockRunner(block, streams[0], spill)) as original,
                closing(BlockRunner(block, streams[1], spill)) as student,
            ):
                counts = torch.ones(0, dtype=torch.bool)
                for group in original.groups():
                    if group.routed:
                        rounded |= routed.quantize(
                            block.name, group, student, counts, schemes, spill
                        )
                        continue
                    rounded |= _quantize_group(block.name, group, original, student, found, schemes)
                    if group.ends_branch and group.layers[0] in found:
                        counts = (
                            found[group.layers[0]].tokens > 0
                        )  # the tokens that matter after it
                streams = [
                    spill.store(f"{kind}.{number + 1}", map(one.output, range(len(one))))
                    for kind, one in zip(_STREAMS, (original, student), strict=True)
                    if number + 1 < count
                ]
            save(block.name, rounded)
            fisher.remove(spill.folder, block)
            for kind in _STREAMS:
                spill.remove(f"{kind}.{number}")


def _quantize_group(
    prefix: str,
    group: LayerGroup,
    original: BlockRunner,
    student: BlockRunner,
    found: dict[str, Sensitivity],
    schemes: dict[str, Scheme],
) -> dict[str, Rounded]:
    names = {layer: f"{prefix}.{layer}.weight" for layer in group.layers}
    layers = [layer for layer, name in names.items() if name in schemes and schemes[name].bits == 4]
    if not layers:
        return {}
    weights = [student.module.get_parameter(f"{layer}.weight") for layer in layers]
    lengths = torch.stack([found[layer].tokens for layer in layers]).to(weights[0])
    importance = lengths.sum(0) ** _TOKEN_POWER
    moment, fitted = _refit(group, original, student, torch.cat(list(weights)), importance)

    inputs = hessian.ldl(moment, _INPUT_DAMPING)
    del moment
    rounded = {}
    targets = fitted.split([len(weight) for weight in weights])
    for layer, weight, target in zip(layers, weights, targets, strict=True):
        result = round_layer(target, schemes[names[layer]], inputs, found[layer].outputs)
        weight.copy_(result.weight())
        rounded[names[layer]] = result.cpu()
    return rounded


def _refit(
    group: LayerGroup,
    original: BlockRunner,
    student: BlockRunner,
    weight: Tensor,
    importance: Tensor,
) -> tuple[Tensor, Tensor]:
    """The second moment of the student's inputs, and the weight that best turns them into the
    float model's outputs. A layer that adds to the residual stream also mends the stream's drift.
    """
    moment = SecondMoment(weight.shape[1], weight.device)
    narrows = group.adds_to_stream or len(weight) < weight.shape[1]
    cross = weight.new_zeros(weight.shape[1], len(weight) if narrows else weight.shape[1])
    emphasis = (importance / importance.mean().clamp(min=1e-30)).sqrt()[:, None]
    for batch in range(len(original)):
        given = student.input_of(group, batch, final=False)
        missing = original.input_of(group, batch, final=True) - given
        if narrows:  # The product with `weight` is cheaper before the sum than after it.
            missing = missing @ weight.T
        if group.adds_to_stream:
            drift = original.stream_before(group, batch) - student.stream_before(group, batch)
            missing += drift / group.gain
        factors, emphasis = emphasis[: len(given)], emphasis[len(given) :]
        given = given * factors
        moment.add(given)
        cross.addmm_(given.T, missing.mul_(factors))

    total = moment.total()
    del moment
    if not (total.isfinite().all() and cross.isfinite().all()):
        raise UserError(
            f"the inputs or gradients of {group.layers[0]} are not finite on the calibration data. "
            "Check the model's weights for NaN or infinity."
        )
    shift = _FIT_SHARE * torch.cholesky_solve(cross, hessian.cholesky(total, _FIT_DAMPING))
    return total, weight + (shift.T if narrows else weight @ shift.T)


def round_layer(
    weight: Tensor, layout: Layout | Scheme, inputs: hessian.LDL, gradients: Tensor
) -> Rounded:
    """Returns the codes and grid of `weight`, [outputs, inputs].

    `gradients` is the second moment of the gradients at the layer's outputs.
    """

    def outputs(grid: grids.Grid) -> hessian.LDL:
        return hessian.ldl(gradients.to(weight), _OUTPUT_DAMPING, grid.step.square().mean((1, 2)))

    scheme = layout.scheme if isinstance(layout, Layout) else layout
    return ldlq.round_on_best_grid(weight, scheme, inputs, outputs)
