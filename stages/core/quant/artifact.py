"""The compressed artifact: what turns the float checkpoint into the fake-quantized student."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.base import artifacts
from stages.core.base.errors import UserError
from stages.core.model import loading
from stages.core.quant import fq_lora
from stages.core.quant.fq_lora import Quantizer
from stages.core.quant.layouts import Layout

_QUANTIZERS = "quantizers.safetensors"
_WEIGHTS = "weights.safetensors"
_INPUT_SCALES = "input_scales.safetensors"


@dataclass(frozen=True)
class State:
    """All that tuning changes, in host memory."""

    quantizers: dict[str, Tensor]  # adapters and ranges
    weights: dict[str, Tensor]  # those that replace the compressed artifact's


@dataclass(frozen=True)
class Compressed:
    """Each dictionary is keyed by the weight's name in the model."""

    layouts: dict[str, Layout]
    quantizers: dict[str, Quantizer]
    weights: dict[str, Tensor]  # those that differ from the checkpoint's
    input_scales: dict[str, Tensor]  # factors on a layer's input channels

    def tensors(self) -> dict[str, nn.Parameter]:
        """Returns every quantizer's adapters and ranges, as `WEIGHT.KEY`."""
        return {
            f"{name}.{key}": tensor
            for name, quantizer in self.quantizers.items()
            for key, tensor in fq_lora.tensors(quantizer).items()
        }

    def state(self) -> State:
        """Returns a copy of those tensors on the host."""
        tensors = self.tensors().items()
        return State({key: one.detach().to("cpu", copy=True) for key, one in tensors}, {})

    @torch.no_grad()
    def restore(self, state: State) -> None:
        """Takes the quantizers' tensors and the weights from `state`."""
        for key, tensor in self.tensors().items():
            tensor.copy_(state.quantizers[key])
        self.weights.update(state.weights)


def write(folder: Path, compressed: Compressed, **notes: Any) -> None:
    """Stores the student before tuning."""
    _save(compressed.input_scales, folder / _INPUT_SCALES)
    layouts = {name: asdict(layout) for name, layout in compressed.layouts.items()}
    state = State(compressed.state().quantizers, compressed.weights)
    write_state(folder, state, **notes, layouts=layouts)


def write_state(folder: Path, state: State, **notes: Any) -> None:
    """Stores what tuning changed."""
    _save(state.quantizers, folder / _QUANTIZERS)
    _save(state.weights, folder / _WEIGHTS)
    artifacts.write_manifest(folder, **notes, weights=len(state.weights))


def read(folder: Path, tuned: Path | None = None) -> Compressed:
    """Returns the student. With `tuned`, what that artifact holds replaces the untuned values."""
    manifest = artifacts.read_manifest(folder)
    described = manifest["layouts"]
    layouts = {name: Layout(**fields) for name, fields in described.items()}
    compressed = Compressed(
        layouts,
        {name: fq_lora.build(layout) for name, layout in layouts.items()},
        load_file(folder / _WEIGHTS) if described or manifest.get("weights") else {},
        load_file(folder / _INPUT_SCALES) if described else {},
    )
    weights = {}
    if tuned and artifacts.read_manifest(tuned).get("weights"):
        weights = load_file(tuned / _WEIGHTS)
    state = load_file((tuned or folder) / _QUANTIZERS) if described else {}
    for key, tensor in compressed.tensors().items():
        if key not in state or state[key].shape != tensor.shape:
            raise UserError(f"{tuned or folder} does not fit {key}. Run `dvc repro` to remake it.")
    compressed.restore(State(state, weights))
    return compressed


def _save(tensors: dict[str, Tensor], file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: value.contiguous().cpu() for key, value in tensors.items()}, file)


def apply_weights(model: PreTrainedModel, weights: dict[str, Tensor]) -> None:
    """Puts `weights` in place of the model's, uncopied. A head among them is no longer tied."""
    head = model.get_output_embeddings()
    if any(f"{name}.weight" in weights for name, one in model.named_modules() if one is head):
        loading.untie(model)
    for name, weight in weights.items():
        model.get_parameter(name).data = weight


def scale_inputs(model: nn.Module, input_scales: dict[str, Tensor]) -> None:
    """Makes each named weight's layer multiply its input first."""
    for name, scale in input_scales.items():
        layer = model.get_submodule(name.rpartition(".")[0])
        layer.register_forward_pre_hook(lambda _, inputs, scale=scale: inputs[0] * scale)


@torch.no_grad()
def dequantize_into(model: PreTrainedModel, compressed: Compressed) -> PreTrainedModel:
    """Gives the fp32 `model` the weights that the artifact describes, and returns it."""
    apply_weights(
        model, {name: weight.float().clone() for name, weight in compressed.weights.items()}
    )
    for name, quantizer in compressed.quantizers.items():
        weight = model.get_parameter(name)
        weight.data = fq_lora.quantize(quantizer, weight.data) * compressed.input_scales.get(
            name, 1
        )
    return model
