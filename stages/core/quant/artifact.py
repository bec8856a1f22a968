"""A quantized model on disk, in format 2: safetensors files of codes, and a manifest of schemes."""

from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from stages.core.base import artifacts
from stages.core.errors import UserError
from stages.core.model import spilling
from stages.core.model.streaming import Replacements
from stages.core.quant import tensor
from stages.core.quant.tensor import QuantizedTensor, Scheme

FORMAT = 2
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
        return {name: one.scheme for name, one in self.tensors.items()}

    def replacements(self) -> Replacements:
        """Returns the means to stream it: each weight in fp32, with its input scale folded in."""
        return {name: partial(self._weight, name) for name in [*self.tensors, *self.weights]}

    def _weight(self, name: str) -> Tensor:
        weight = self.tensors[name].dequantize() if name in self.tensors else self.weights[name]
        return weight * self.input_scales[name] if name in self.input_scales else weight


def write_part(file: Path, part: QuantizedModel) -> None:
    """Stores some of a model's weights. The file appears only once it is whole."""
    stored = part.weights | {name + _INPUT_SCALE: one for name, one in part.input_scales.items()}
    for name, one in part.tensors.items():
        stored |= one.parts(name)
    spilling.write(file, stored)


def finish(folder: Path, schemes: dict[str, Scheme], **notes: Any) -> None:
    """Writes the manifest, which makes the parts in `folder` an artifact."""
    described = {name: asdict(scheme) for name, scheme in schemes.items()}
    artifacts.write_manifest(folder, format=FORMAT, **notes, schemes=described)


def write(folder: Path, model: QuantizedModel, **notes: Any) -> None:
    """Stores the model in one part."""
    artifacts.clear(folder)
    write_part(folder / "weights.safetensors", model)
    finish(folder, model.schemes(), **notes, weights=len(model.weights))


def read(folder: Path) -> QuantizedModel:
    """Returns the model, as maps of its files. `formats.read` also opens format 1."""
    schemes = artifacts.read_manifest(folder)["schemes"]
    stored = {k: v for f in sorted(folder.glob("*.safetensors")) for k, v in load_file(f).items()}
    try:
        tensors = {n: tensor.take_parts(stored, n, Scheme(**one)) for n, one in schemes.items()}
    except KeyError as error:
        raise UserError(f"{folder} lacks {error}. Run `dvc repro --force` to remake it.") from error
    scaled = [key.removesuffix(_INPUT_SCALE) for key in stored if key.endswith(_INPUT_SCALE)]
    return QuantizedModel(tensors, stored, {n: stored.pop(n + _INPUT_SCALE) for n in scaled})
