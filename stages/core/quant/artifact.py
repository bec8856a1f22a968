"""A quantized model on disk, in format 2: safetensors files of codes, and a manifest of schemes."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from stages.core.errors import UserError
from stages.core.model import loading, spilling
from stages.core.model.streaming import Changes, Replacements
from stages.core.pipeline import artifacts
from stages.core.quant import grid
from stages.core.quant.tensor import Scheme

FORMAT = artifacts.QUANTIZED
_INPUT_SCALE = "/input_scale"
GridOf = Callable[[dict[str, Any]], grid.Grid[Any]]  # takes a grid's fields in a manifest


@dataclass(frozen=True)
class QuantizedModel:
    """What differs from the float checkpoint. Each dictionary is keyed by the weight's name."""

    tensors: dict[str, Any] = field(default_factory=dict)  # each `Packed`, as its grid packs it
    weights: dict[str, Tensor] = field(default_factory=dict)  # tuned or rotated, and left in float
    input_scales: dict[str, Tensor] = field(default_factory=dict)  # AWQ's, on a layer's inputs

    def __or__(self, newer: "QuantizedModel") -> "QuantizedModel":
        return QuantizedModel(
            self.tensors | newer.tensors,
            self.weights | newer.weights,
            self.input_scales | newer.input_scales,
        )

    def schemes(self) -> dict[str, Any]:
        """Returns each quantized weight's grid."""
        return {name: quantized.scheme for name, quantized in self.tensors.items()}

    def replacements(self, device: torch.device | None = None) -> Replacements:
        """Returns the means to stream it: each weight in fp32, with its input scale folded in.

        With a `device`, the codes go there packed, and are unpacked there.
        """
        return {n: partial(self._weight, n, device) for n in [*self.tensors, *self.weights]}

    def applied_to(self, model: PreTrainedModel) -> PreTrainedModel:
        """Gives `model` the float weights, uncopied, and a head of its own if this has one."""
        loading.untie_if_named(model, self.tensors)
        loading.apply_weights(model, self.weights)
        return model

    def with_fp16_scales(self) -> "QuantizedModel":
        """Returns it with the scales that an export holds. Tuning keeps them in fp32 meanwhile."""
        tensors = {
            name: replace(t, scales=t.scheme.stored_scales(t.scales))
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

    def _weight(self, name: str, device: torch.device | None) -> Tensor:
        if name not in self.tensors:
            return self.weights[name]
        weight: Tensor = self.tensors[name].map(lambda part: part.to(device)).dequantize()
        return weight * self.input_scales[name].to(device) if name in self.input_scales else weight


def plainly_rounded(
    grids: Mapping[str, grid.Grid[Any]],
    tuned: Changes,
    device: torch.device,
    model: PreTrainedModel,
) -> Replacements:
    """Returns the weights of the `tuned` model at their nearest levels, which needs no data."""
    weights = dict(tuned(model))

    def rounded(weight: Callable[[], Tensor], name: str) -> Tensor:
        packed: grid.Packed = grid.round_to_nearest(weight().to(device), grids[name])
        return packed.dequantize()

    sources = {name: weights.get(name) or model.get_parameter(name).data.detach for name in grids}
    return weights | {name: partial(rounded, weight, name) for name, weight in sources.items()}


def from_parts(stored: dict[str, Tensor], schemes: Mapping[str, grid.Grid[Any]]) -> QuantizedModel:
    """Takes over what `QuantizedModel.parts` gave."""
    tensors = {name: scheme.take_parts(stored, name) for name, scheme in schemes.items()}
    scaled = [key.removesuffix(_INPUT_SCALE) for key in stored if key.endswith(_INPUT_SCALE)]
    return QuantizedModel(tensors, stored, {n: stored.pop(n + _INPUT_SCALE) for n in scaled})


def write_part(file: Path, part: QuantizedModel) -> None:
    """Stores some of a model's weights. The file appears only once it is whole."""
    spilling.write(file, part.parts())


def finish(folder: Path, schemes: Mapping[str, Any], **notes: Any) -> None:
    """Writes the manifest, which makes the parts in `folder` an artifact."""
    described = {name: asdict(scheme) for name, scheme in schemes.items()}
    artifacts.write_manifest(folder, format=FORMAT, **notes, schemes=described)


def write(folder: Path, model: QuantizedModel, **notes: Any) -> None:
    """Stores the model in one part, beside whatever else `folder` holds."""
    write_part(folder / "weights.safetensors", model)
    finish(folder, model.schemes(), **notes, weights=len(model.weights))


def even_grid(fields: dict[str, Any]) -> Scheme:
    """The `GridOf` for the formats whose weights follow `compress.*`."""
    return Scheme(**fields)


def read(folder: Path, grid_of: GridOf = even_grid) -> QuantizedModel:
    """Returns the model, as maps of its files."""
    grids = {n: grid_of(fields) for n, fields in artifacts.read_manifest(folder)["schemes"].items()}
    stored = {k: v for f in sorted(folder.glob("*.safetensors")) for k, v in load_file(f).items()}
    try:
        return from_parts(stored, grids)
    except KeyError as error:
        raise UserError(f"{folder} lacks {error}. Run `dvc repro --force` to remake it.") from error
