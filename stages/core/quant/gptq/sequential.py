"""GPTQ through the whole model: layer after layer, each making up for those before it.

A layer is fitted on the inputs that the quantized layers before it give, to the outputs that it
has in the float model. Tokens count by how much the predictions depend on them.
"""

import tempfile
from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from stages.core.base.errors import UserError
from stages.core.model import blocks, devices
from stages.core.model.heads import Head
from stages.core.quant import grids
from stages.core.quant.gptq import fisher, hessian, ldlq
from stages.core.quant.gptq.block_runner import BlockRunner, LayerGroup
from stages.core.quant.gptq.fisher import Sensitivity
from stages.core.quant.gptq.hessian import SecondMoment
from stages.core.quant.grids import Rounded
from stages.core.quant.layouts import Layout

# Each damping is a share of the mean diagonal. The values come from runs on validation text.
_INPUT_DAMPING = 0.03
_OUTPUT_DAMPING = 0.3
_FIT_DAMPING = 0.03
_FIT_SHARE = 0.5  # of the way to the least-squares fit; the whole way overfits
_TOKEN_POWER = 0.75  # below 1, since one random gradient gives a noisy length


@torch.no_grad()
def quantize(
    stack: blocks.Stack, head: Head, layouts: dict[str, Layout], scratch: Path | None
) -> dict[str, Rounded]:
    """Rounds the blocks' 4-bit linear layers, where `head` is. The model is left as it was."""
    device = head.weight.device
    rounded: dict[str, Rounded] = {}
    with tempfile.TemporaryDirectory(dir=scratch) as folder, devices.tensor_cores():
        fisher.measure(stack, head, Path(folder))
        float_hidden = quantized_hidden = [hidden.to(device) for hidden in stack.inputs]
        for block in tqdm(stack.blocks, desc="gptq: rounding", unit="block"):
            found = fisher.take(Path(folder), block, device)
            with (
                closing(BlockRunner(block, float_hidden)) as original,
                closing(BlockRunner(block, quantized_hidden)) as student,
            ):
                for group in original.groups():
                    rounded |= _quantize_group(block.name, group, original, student, found, layouts)
                float_hidden = [original.output(batch) for batch in range(len(float_hidden))]
                quantized_hidden = [student.output(batch) for batch in range(len(quantized_hidden))]
    return rounded


def _quantize_group(
    prefix: str,
    group: LayerGroup,
    original: BlockRunner,
    student: BlockRunner,
    found: dict[str, Sensitivity],
    layouts: dict[str, Layout],
) -> dict[str, Rounded]:
    names = {layer: f"{prefix}.{layer}.weight" for layer in group.layers}
    layers = [layer for layer, name in names.items() if name in layouts and layouts[name].trainable]
    if not layers:
        return {}
    weights = [student.module.get_parameter(f"{layer}.weight") for layer in layers]
    importance = torch.stack([found[layer].tokens for layer in layers]).sum(0) ** _TOKEN_POWER
    moment, fitted = _refit(group, original, student, torch.cat(list(weights)), importance)

    inputs = hessian.ldl(moment, _INPUT_DAMPING)
    rounded = {}
    targets = fitted.split([len(weight) for weight in weights])
    for layer, weight, target in zip(layers, weights, targets, strict=True):
        result = round_layer(target, layouts[names[layer]], inputs, found[layer].outputs)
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
            missing += original.stream_before(group, batch) - student.stream_before(group, batch)
        factors, emphasis = emphasis[: len(given)], emphasis[len(given) :]
        given = given * factors
        moment.add(given)
        cross.addmm_(given.T, missing.mul_(factors))

    total = moment.total()
    if not (total.isfinite().all() and cross.isfinite().all()):
        raise UserError(
            f"the inputs or gradients of {group.layers[0]} are not finite on the calibration data. "
            "Check the model's weights for NaN or infinity."
        )
    shift = _FIT_SHARE * torch.cholesky_solve(cross, hessian.cholesky(total, _FIT_DAMPING))
    return total, weight + (shift.T if narrows else weight @ shift.T)


def round_layer(weight: Tensor, layout: Layout, inputs: hessian.LDL, gradients: Tensor) -> Rounded:
    """Returns the codes and grid of `weight`, [outputs, inputs].

    `gradients` is the second moment of the gradients at the layer's outputs.
    """
    groups = weight.reshape(len(weight), -1, layout.group_size)
    grid = grids.search(groups, inputs.pivots.view(groups.shape[1:]), layout.symmetric)
    outputs = hessian.ldl(gradients, _OUTPUT_DAMPING, grid.step.square().mean((1, 2)))
    step, low = (part.expand_as(groups).flatten(1) for part in (grid.step, grid.low))
    codes = ldlq.round_with_feedback(weight, step, low, inputs, outputs)
    return Rounded(codes.to(torch.int8).view_as(groups), grid, weight.shape)
