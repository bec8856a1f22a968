"""Builds NNCF's fake quantizers from quantized tensors, and absorbs them into those again."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from stages.core.base import artifacts
from stages.core.model.streaming import Replacements
from stages.core.quant import artifact, awq, fq_lora, fq_state, layouts
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.fq_state import Compressed, State
from stages.core.quant.tensor import QuantizedTensor

_BORDER = 0.499  # of a step; at a half, NNCF's arithmetic may round either way


def with_quantizers(model: QuantizedModel, rank: int, seed: int) -> Compressed:
    """Returns a student that is exactly `model`: its weights lie on their levels, and B is 0."""
    generator = torch.Generator().manual_seed(seed)
    sides = {name: one.shape for name, one in model.tensors.items()}
    shapes = layouts.of_all(model.schemes(), sides, rank)
    quantizers = {name: fq_lora.build(layout) for name, layout in shapes.items()}
    for name, quantizer in quantizers.items():
        fq_lora.set_grid(quantizer, model.tensors[name].grid())
        quantizer.lora_A.data.normal_(std=shapes[name].shape[1] ** -0.5, generator=generator)
    return Compressed(
        shapes, quantizers, dict(model.weights), dict(model.input_scales), dict(model.tensors)
    )


def read(folder: Path, tuned: Path | None = None) -> Compressed:
    """Returns the student in an artifact of either format. `tuned` is in format 1, if given."""
    if artifacts.format_of(folder) == artifact.FORMAT:
        notes = artifacts.read_manifest(folder)
        student = with_quantizers(artifact.read(folder), notes["lora_rank"], notes["seed"])
    else:
        student = fq_state.read(folder)
    if tuned:
        student.restore(fq_state.read_state(tuned, student))
    return student


def for_tuning(
    folder: Path, model: PreTrainedModel, rotated: Replacements, full: bool = False
) -> Compressed:
    """Returns the student in `folder`, with the float weights that its codes were rounded from.

    A weight near the border of two levels crosses it after a small step, so tuning starts from
    those weights. They are `model`'s, `rotated`, and rescaled as AWQ did. GPTQ's codes are not the
    nearest to any, and stay packed. So do all 8-bit ones, unless the `full` weights are tuned.
    """
    student, init = read(folder), artifacts.read_manifest(folder).get("init")
    for name, quantized in list(student.packed.items()):
        if init != "gptq" and (full or student.layouts[name].trainable):
            del student.packed[name]
            if name in rotated or init == "awq":
                weight = (
                    rotated[name]().cpu() if name in rotated else model.get_parameter(name).data
                )
                student.weights[name] = _within_levels(weight, quantized, init == "awq")
    return student


def _within_levels(weight: Tensor, quantized: QuantizedTensor, rescale: bool) -> Tensor:
    """Returns `weight` in fp16, with any element that would round to another code on its level."""
    levels, grid = quantized.dequantize(), quantized.grid()
    if rescale:
        rows, columns = awq.rescaling(weight.float(), levels)
        weight = weight * rows * columns
    grouped = *grid.step.shape[:-1], -1
    steps = (weight.half().view(grouped) / grid.step).clamp_(
        grid.low, grid.low + quantized.scheme.top
    )
    offsets = steps.sub_(levels.view(grouped) / grid.step).abs_().view_as(levels)
    return torch.where(offsets < _BORDER, weight.half(), levels.half())


def absorbed(student: Compressed, model: PreTrainedModel) -> QuantizedModel:
    """Returns the whole student as quantized tensors. `model` has the checkpoint's weights."""
    floats = {name: one for name, one in student.weights.items() if name not in student.layouts}
    tensors = _absorb(student, student.layouts, model)
    return QuantizedModel(tensors, floats, student.input_scales)


def changes(student: Compressed, state: State, model: PreTrainedModel) -> QuantizedModel:
    """Gives the student its tuned `state`, and returns what that changes in the untuned model."""
    student.restore(state)
    frozen, floats = state.split()
    moved = [n for n, layout in student.layouts.items() if layout.trainable or n in floats]
    tensors = _absorb(student, [name for name in moved if name not in frozen], model) | frozen
    return QuantizedModel(tensors, {n: one for n, one in floats.items() if n not in tensors})


def _absorb(
    student: Compressed, names: Iterable[str], model: PreTrainedModel
) -> dict[str, QuantizedTensor]:
    def weight(name: str) -> Tensor:
        if name in student.packed:
            return student.packed[name].dequantize()
        return student.weights[name] if name in student.weights else model.get_parameter(name).data

    return {
        name: fq_lora.absorbed(student.quantizers[name], weight(name), student.layouts[name].scheme)
        for name in names
    }
