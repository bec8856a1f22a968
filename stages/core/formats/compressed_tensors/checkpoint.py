"""Writes a model's codes as a compressed-tensors checkpoint, and reads them back.

Names, shards and configs are dealt with here. A `Layout` says how one rounded matrix is stored.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from stages.core.data.examples import Examples
from stages.core.formats.compressed_tensors.integers import Integers
from stages.core.formats.format import Export
from stages.core.model import blocks, huggingface, loading, weight_files
from stages.core.model.streaming import Replacements
from stages.core.pipeline import artifacts
from stages.core.pipeline.settings import Params
from stages.core.quant.artifact import QuantizedModel

_INTEGERS = Integers()


class Layout(Protocol):
    """How rounded matrices are stored. Each `weight` is the `Packed` that its grid makes."""

    def group(self, weight: Any) -> dict[str, Any]:
        """Returns its entry of `config_groups`, with the `format` and without the `targets`."""

    def tensors(self, name: str, weight: Any) -> dict[str, Tensor]:
        """Returns the tensors of the weight of that name, by what follows their layer's name."""

    def unpacked(self, tensors: Mapping[str, Tensor], group: dict[str, Any]) -> Any:
        """Undoes `tensors`. The layer's bias may be among them."""


def write(
    export: Export,
    p: Params,
    quantized: QuantizedModel,
    examples: Examples,
    device: torch.device,
    layout: Layout = _INTEGERS,
) -> dict[str, Any]:
    """Writes the checkpoint. Matrices that stay in float go out in 16 bits."""
    folder, checkpoint = export.folder, export.served.checkpoint
    float_model = quantized.applied_to(loading.load_mapped(checkpoint))
    state = {
        name: weight.half() if weight.ndim > 1 and weight.dtype == torch.float32 else weight
        for name, weight in float_model.state_dict().items()
        if name not in quantized.tensors
    }
    if float_model.get_output_embeddings().weight is float_model.get_input_embeddings().weight:
        del state[loading.head_name(float_model)]
    packed = {name.removesuffix(".weight"): weight for name, weight in quantized.tensors.items()}
    for name, weight in quantized.tensors.items():
        layer = name.removesuffix(".weight")
        state |= {f"{layer}.{key}": part for key, part in layout.tensors(name, weight).items()}

    artifacts.clear(folder)
    _save(folder, state)
    config = huggingface.config_of(float_model, checkpoint)
    config["tie_word_embeddings"] = loading.head_name(float_model) not in state
    left = [name for name in blocks.linear_layers(float_model) if name not in packed]
    artifacts.write_json(
        folder / "config.json", config | {"quantization_config": _described(packed, left, layout)}
    )
    tokenizer = export.served.exported_tokenizer()
    huggingface.finish(folder, checkpoint, tokenizer, export.served.generation)
    return {}


def read(export: Export, model: PreTrainedModel, layout: Layout = _INTEGERS) -> QuantizedModel:
    """Returns the weights as the files hold them, under the names that they have in `model`."""
    stored, config = weight_files.mapped(export.folder), loading.load_config(export.folder)
    by_layer: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, part in stored.items():
        layer, _, key = name.rpartition(".")
        by_layer[layer][key] = part
    layers = [layer for layer, parts in by_layer.items() if "weight_scale" in parts]
    tensors = {
        f"{layer}.weight": layout.unpacked(by_layer[layer], group)
        for group in config.quantization_config["config_groups"].values()
        for layer in (layers if group["targets"] == ["Linear"] else group["targets"])
    }
    names = dict(model.named_parameters(remove_duplicate=False)).keys() & stored.keys()
    return QuantizedModel(tensors, {name: stored[name] for name in names - tensors.keys()})


def weights(
    export: Export, model: PreTrainedModel, device: torch.device, layout: Layout = _INTEGERS
) -> Replacements:
    """Returns the means to compute each weight as the files hold it, in fp32."""
    return read(export, model, layout).replacements(device)


def size_bytes(export: Export) -> int:
    """Returns the size of the files of weights."""
    return sum(file.stat().st_size for file in weight_files.find(export.folder))


def _save(folder: Path, state: dict[str, Tensor]) -> None:
    shards = split_state_dict_into_shards_factory(
        state,
        get_storage_size=lambda part: part.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size="2GB",
    )
    for file, names in shards.filename_to_tensors.items():
        save_file(
            {name: state[name].contiguous() for name in names}, folder / file, {"format": "pt"}
        )
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        artifacts.write_json(folder / "model.safetensors.index.json", index)


def _described(packed: dict[str, Any], left: list[str], layout: Layout) -> dict[str, Any]:
    """Returns the `quantization_config`, as the format's own package validates and spells it."""
    from compressed_tensors.quantization import QuantizationConfig

    layers = defaultdict(list)
    for name, weight in packed.items():
        layers[json.dumps(layout.group(weight))].append(name)
    groups = {
        f"group_{number}": json.loads(group) | {"targets": names if len(layers) > 1 else ["Linear"]}
        for number, (group, names) in enumerate(layers.items())
    }
    first, *others = {group["format"] for group in groups.values()}
    whole = {
        "config_groups": groups,
        "format": "mixed-precision" if others else first,
        "ignore": left,
    }
    config = QuantizationConfig.model_validate(whole | {"quantization_status": "compressed"})
    return {**config.model_dump(), "version": metadata.version("compressed-tensors")}
