"""The student as `finetune` holds it, with NNCF's fake quantizers. Format 1 stores just that."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.base import artifacts
from stages.core.errors import UserError
from stages.core.model import loading
from stages.core.quant import fq_lora, tensor
from stages.core.quant.fq_lora import Quantizer
from stages.core.quant.layouts import Layout
from stages.core.quant.tensor import QuantizedTensor, Scheme

_QUANTIZERS = "quantizers.safetensors"
_WEIGHTS = "weights.safetensors"
_INPUT_SCALES = "input_scales.safetensors"


@dataclass(frozen=True)
class State:
    """All that tuning changes, in host memory."""

    quantizers: dict[str, Tensor]  # adapters and ranges
    weights: dict[str, Tensor]  # those that replace the start's; frozen codes as their `parts`

    def split(self) -> tuple[dict[str, QuantizedTensor], dict[str, Tensor]]:
        """Returns the weights whose 4-bit codes are frozen, and the float ones."""
        floats, frozen = dict(self.weights), {}
        for name in [key.removesuffix("/codes") for key in floats if key.endswith("/codes")]:
            size = 2 * floats[f"{name}/codes"].shape[-1] // floats[f"{name}/scales"].shape[-1]
            scheme = Scheme(4, size, symmetric=f"{name}/zero_points" not in floats)
            frozen[name] = tensor.take_parts(floats, name, scheme)
        return frozen, floats

    def unpacked(self) -> "State":
        """Returns it as format 1 has it, with frozen codes as fp16 weights on their levels."""
        frozen, floats = self.split()
        return State(
            self.quantizers, floats | {n: t.dequantize().half() for n, t in frozen.items()}
        )


@dataclass(frozen=True)
class Compressed:
    """Each dictionary is keyed by the weight's name in the model."""

    layouts: dict[str, Layout]
    quantizers: dict[str, Quantizer]
    weights: dict[str, Tensor]  # those that differ from the checkpoint's
    input_scales: dict[str, Tensor]  # factors on a layer's input channels
    # Weights that start on their levels, and so need no float copy. None is in `weights` too.
    packed: dict[str, QuantizedTensor] = field(default_factory=dict)

    def unpacked(self) -> "Compressed":
        """Returns it as format 1 has it, with the packed weights in fp16."""
        levels = {name: one.dequantize().half() for name, one in self.packed.items()}
        return replace(self, weights=self.weights | levels, packed={})

    def tensors(self) -> dict[str, nn.Parameter]:
        """Returns every quantizer's adapters and ranges, as `WEIGHT.KEY`."""
        return {
            f"{name}.{key}": one
            for name, quantizer in self.quantizers.items()
            for key, one in fq_lora.tensors(quantizer).items()
        }

    def state(self) -> State:
        """Returns a copy of those tensors on the host."""
        tensors = self.tensors().items()
        return State({key: one.detach().to("cpu", copy=True) for key, one in tensors}, {})

    @torch.no_grad()
    def restore(self, state: State) -> None:
        """Takes the quantizers' tensors and the weights from `state`."""
        for key, one in self.tensors().items():
            one.copy_(state.quantizers[key])
        frozen, floats = state.split()
        for name in [*frozen, *floats]:
            self.weights.pop(name, None)
            self.packed.pop(name, None)
        self.packed.update(frozen)
        self.weights.update(floats)


def write(folder: Path, compressed: Compressed, **notes: Any) -> None:
    """Stores the student before tuning, in format 1."""
    _save(compressed.input_scales, folder / _INPUT_SCALES)
    layouts = {name: asdict(layout) for name, layout in compressed.layouts.items()}
    state = State(compressed.state().quantizers, compressed.unpacked().weights)
    write_state(folder, state, **notes, layouts=layouts)


def write_state(folder: Path, state: State, **notes: Any) -> None:
    """Stores what tuning changed, in format 1."""
    state = state.unpacked()
    _save(state.quantizers, folder / _QUANTIZERS)
    _save(state.weights, folder / _WEIGHTS)
    artifacts.write_manifest(folder, **notes, weights=len(state.weights))


def read(folder: Path) -> Compressed:
    """Returns the student that `write` stored."""
    described = artifacts.read_manifest(folder)["layouts"]
    layouts = {name: Layout(**fields) for name, fields in described.items()}
    quantizers = {name: fq_lora.build(layout) for name, layout in layouts.items()}
    input_scales = load_file(folder / _INPUT_SCALES) if layouts else {}
    student = Compressed(layouts, quantizers, {}, input_scales)
    student.restore(read_state(folder, student))
    return student


def read_state(folder: Path, student: Compressed) -> State:
    """Returns the state in `folder`, once it is seen to fit the student's quantizers."""
    manifest = artifacts.read_manifest(folder)
    has_weights = manifest.get("weights") or manifest.get("layouts")
    tensors = load_file(folder / _QUANTIZERS) if student.layouts else {}
    for key, one in student.tensors().items():
        if key not in tensors or tensors[key].shape != one.shape:
            raise UserError(f"{folder} does not fit {key}. Run `dvc repro` to remake it.")
    return State(tensors, load_file(folder / _WEIGHTS) if has_weights else {})


def _save(tensors: dict[str, Tensor], file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: value.contiguous().cpu() for key, value in tensors.items()}, file)


def scale_inputs(model: nn.Module, input_scales: dict[str, Tensor]) -> None:
    """Makes each named weight's layer multiply its input first."""
    for name, scale in input_scales.items():
        layer = model.get_submodule(name.rpartition(".")[0])
        layer.register_forward_pre_hook(lambda _, inputs, scale=scale: inputs[0] * scale)


def packed(model: PreTrainedModel, compressed: Compressed) -> PreTrainedModel:
    """Returns the float `model` with integer weights and their decoders, as NNCF strips it."""
    weights = compressed.weights | {n: one.dequantize() for n, one in compressed.packed.items()}
    loading.apply_weights(model, {name: weight.float() for name, weight in weights.items()})
    scale_inputs(model, compressed.input_scales)
    return fq_lora.pack(model, compressed.quantizers) if compressed.quantizers else model
