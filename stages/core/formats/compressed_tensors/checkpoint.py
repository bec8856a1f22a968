"""Writes a model's codes as a compressed-tensors checkpoint, and reads them back.

Names, shards and configs are dealt with here. A `Layout` says how one rounded matrix is stored.
"""

import json
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from stages.core.data.examples import Examples
from stages.core.formats.compressed_tensors import families, floats
from stages.core.formats.compressed_tensors.families import Family
from stages.core.formats.compressed_tensors.integers import Integers
from stages.core.formats.format import Export
from stages.core.model import blocks, huggingface, loading, structure, unloaded, weight_files
from stages.core.model.streaming import Replacements
from stages.core.pipeline import artifacts
from stages.core.pipeline.settings import Params
from stages.core.quant.artifact import QuantizedModel

_INTEGERS = Integers()
_EVERY_LAYER = "Linear"
_EVERY_EXPERT = r"re:.*\.experts\.\d+\."
_EVERY_ROUTER = r"re:.*\.(gate|router)$"  # They are linear layers only in vLLM.
_DRAFT_HEAD = re.compile(r"(?:.*\.)?mtp(?:_\w+)?(?=\.)|.*?layers\.\d+")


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
    """Writes the checkpoint, with the original's towers and any draft head as they came."""
    folder, checkpoint = export.folder, export.served.checkpoint
    model = loading.load_mapped(checkpoint, towers=True)
    family, tensors = families.of(model.config), model.state_dict()
    dtypes = {name: floats.dtype_for(name, weight, family) for name, weight in tensors.items()}
    in_float = floats.of_text(quantized.applied_to(model), quantized.tensors)
    state = floats.stacked(model, {n: w.to(dtypes[n]) for n, w in in_float.items()}, family)
    for name, weight in quantized.tensors.items():
        layer = name.removesuffix(".weight")
        state |= {f"{layer}.{key}": part for key, part in layout.tensors(name, weight).items()}
    state = {family.stored_name(name): part for name, part in state.items()}
    draft = unloaded.draft_head(checkpoint, rotated=p.rotate.method != "none")

    artifacts.clear(folder)
    _save(folder, state | floats.of_towers(model) | draft)
    config = huggingface.config_of(model, checkpoint)
    config["tie_word_embeddings"] = loading.head_name(model) not in in_float
    groups = _groups(quantized.tensors, layout, family)
    config["quantization_config"] = _described(groups, _ignored(model, in_float, draft))
    artifacts.write_json(folder / "config.json", config)
    huggingface.copy_processor(folder, checkpoint)
    tokenizer = export.served.exported_tokenizer()
    huggingface.finish(folder, checkpoint, tokenizer, export.served.generation)
    return {"written": [*in_float, *quantized.tensors, *loading.towers(model), *draft]}


def read(export: Export, model: PreTrainedModel, layout: Layout = _INTEGERS) -> QuantizedModel:
    """Returns the weights as the files hold them, under the names that they have in `model`."""
    stored, config = weight_files.mapped(export.folder), loading.load_config(export.folder)
    family, groups = families.of(config), config.quantization_config["config_groups"].values()
    group_of = {target: group for group in groups for target in group["targets"]}
    by_layer: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, part in stored.items():
        layer, _, key = name.rpartition(".")
        by_layer[layer][key] = part
    tensors = {}
    for layer in blocks.linear_layers(model):
        parts = by_layer[family.stored_name(name := f"{layer}.weight").removesuffix(".weight")]
        if "weight_scale" in parts:
            group = group_of.get(_target(layer, family)) or group_of[_EVERY_LAYER]
            tensors[name] = layout.unpacked(parts, group)
    in_float = floats.read(model, stored, family)
    return QuantizedModel(tensors, {n: w for n, w in in_float.items() if n not in tensors})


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


def _target(layer: str, family: Family) -> str:
    return _EVERY_EXPERT if structure.is_expert(layer) else family.target(layer)


def _groups(tensors: dict[str, Any], layout: Layout, family: Family) -> list[dict[str, Any]]:
    """Returns the `config_groups`. One that has all layers but the experts need not list them."""
    targets: dict[str, set[str]] = defaultdict(set)
    for name, weight in tensors.items():
        targets[json.dumps(layout.group(weight))].add(_target(name.removesuffix(".weight"), family))
    dense = [group for group, names in targets.items() if names != {_EVERY_EXPERT}]
    if len(dense) == 1:
        targets[dense[0]] = {_EVERY_LAYER}
    return [json.loads(group) | {"targets": sorted(names)} for group, names in targets.items()]


def _ignored(model: PreTrainedModel, in_float: Container[str], draft: Iterable[str]) -> list[str]:
    """Returns the targets for all that a runtime might take for a layer with codes."""
    family, head = families.of(model.config), loading.head_name(model)
    layers = [
        n for n in blocks.linear_layers(model) if f"{n}.weight" in in_float or f"{n}.weight" == head
    ]
    targets = [_target(layer, family) for layer in layers]
    targets += [_EVERY_ROUTER] * bool(structure.expert_stacks(model))
    # vLLM puts these under other parents, and names the layers within them in its own way.
    modules = [*loading.towers(model), *(m[0] for m in map(_DRAFT_HEAD.match, draft) if m)]
    targets += [rf"re:(.*\.)?{re.escape(name.removeprefix('model.'))}\." for name in modules]
    return list(dict.fromkeys(targets))


def _described(groups: list[dict[str, Any]], ignored: list[str]) -> dict[str, Any]:
    """Returns the `quantization_config`, as the format's own package validates and spells it."""
    from compressed_tensors.quantization import QuantizationConfig

    first, *others = {group["format"] for group in groups}
    config = QuantizationConfig.model_validate(
        {
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "format": "mixed-precision" if others else first,
            "ignore": ignored,
            "quantization_status": "compressed",
        }
    )
    return {**config.model_dump(), "version": metadata.version("compressed-tensors")}
