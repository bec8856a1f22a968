"""A quantized model on disk, in format 2: safetensors files of codes, and a manifest of schemes."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from stages.core.errors import UserError
from stages.core.model import loading, spilling
from stages.core.model.streaming import Replacements
from stages.core.pipeline import artifacts
from stages.core.quant import grid
from stages.core.quant.tensor import QuantizedTensor, Scheme

FORMAT = artifacts.QUANTIZED
_INPUT_SCALE = "/input_scale"


@dataclass(frozen=True)
class QuantizedModel:
    """What differs from the float checkpoint. Each dictionary is keyed by the weight's name."""

    tensors: dict[str, QuantizedTensor] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)  # tuned or rotated, and left in float
    input_scales: dict[str, Tensor] = field(default_factory=dict)  # AWQ's, on a layer's inputs

    def __or__(self, newer: "QuantizedModel") -> "QuantizedModel":
        return QuantizedModel(
            self.tensors | newer.tensors,
            self.weights | newer.weights,
            self.input_scales | newer.input_scales,
        )

    def schemes(self) -> dict[str, Scheme]:
        """Returns each quantized weight's scheme."""
        return {name: quantized.scheme for name, quantized in self.tensors.items()}

    def replacements(self) -> Replacements:
        """Returns the means to stream it: each weight in fp32, with its input scale folded in."""
        return {name: partial(self._weight, name) for name in [*self.tensors, *self.weights]}

    def applied_to(self, model: PreTrainedModel) -> PreTrainedModel:
        """Gives `model` the float weights, uncopied, and a head of its own if this has one."""
        loading.untie_if_named(model, self.tensors)
        loading.apply_weights(model, self.weights)
        return model

    def with_fp16_scales(self) -> "QuantizedModel":
        """Returns it with the scales that an export holds. Tuning keeps them in fp32 meanwhile."""
        tensors = {
            name: replace(t, scales=grid.storable(t.scales.abs()).copysign(t.scales).half())
            for name, t in self.tensors.items()
            if t.scales.dtype.itemsize > 2
        }
        return self | QuantizedModel(tensors)

    def parts(self) -> dict[str, Tensor]:
        """Returns all its tensors, under the keys by which they are stored."""
        stored = self.weights | {n + _INPUT_SCALE: s for n, s in self.input_scales.items()}
        for name, quantized in self.tensors.items():
            stored |= quantized.parts(name)
        return stored

    def _weight(self, name: str) -> Tensor:
        weight = self.tensors[name].dequantize() if name in self.tensors else self.weights[name]
        return weight * self.input_scales[name] if name in self.input_scales else weight


def from_parts(stored: dict[str, Tensor], schemes: Mapping[str, grid.Grid[Any]]) -> QuantizedModel:
    """Takes over what `QuantizedModel.parts` gave."""
    tensors = {name: scheme.take_parts(stored, name) for name, scheme in schemes.items()}
    scaled = [key.removesuffix(_INPUT_SCALE) for key in stored if key.endswith(_INPUT_SCALE)]
    return QuantizedModel(tensors, stored, {n: stored.pop(n + _INPUT_SCALE) for n in scaled})


def write_part(file: Path, part: QuantizedModel) -> None:
    """Stores some of a model's weights. The file appears only once it is whole."""
    spilling.write(file, part.parts())


def finish(folder: Path, schemes: dict[str, Scheme], **notes: Any) -> None:
    """Writes the manifest, which makes the parts in `folder` an artifact."""
    described = {name: asdict(scheme) for name, scheme in schemes.items()}
    artifacts.write_manifest(folder, format=FORMAT, **notes, schemes=described)


def write(folder: Path, model: QuantizedModel, **notes: Any) -> None:
    """Stores the model in one part."""
    artifacts.clear(folder)
    write_part(folder / "weights.safetensors", model)
    finish(folder, model.schemes(), **notes, weights=len(model.weights))


def read(folder: Path, grids: Mapping[str, grid.Grid[Any]] | None = None) -> QuantizedModel:
    """Returns the model, as maps of its files. Without `grids`, the manifest has its schemes."""
    if grids is None:
        grids = {
            n: Scheme(**kept) for n, kept in artifacts.read_manifest(folder)["schemes"].items()
        }
    stored = {k: v for f in sorted(folder.glob("*.safetensors")) for k, v in load_file(f).items()}
    try:
        return from_parts(stored, grids)
    except KeyError as error:
        raise UserError(f"{folder} lacks {error}. Run `dvc repro --force` to remake it.") from error
