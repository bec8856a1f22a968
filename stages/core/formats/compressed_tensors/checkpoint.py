"""Writes a model's codes as a compressed-tensors checkpoint, and reads them back.

Its `pack-quantized` layout is ours, read as 32-bit words.
"""

from collections import defaultdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from stages.core.data.examples import Examples
from stages.core.formats.format import Export
from stages.core.model import blocks, huggingface, loading, weight_files
from stages.core.model.streaming import Replacements
from stages.core.pipeline import artifacts
from stages.core.pipeline.settings import Params
from stages.core.quant import tensor
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.tensor import QuantizedTensor, Scheme

_LAYOUT = "pack-quantized"


def write(
    export: Export, p: Params, quantized: QuantizedModel, examples: Examples, device: torch.device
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
        state |= {f"{name}_{key}": part for key, part in _parts(weight).items()}

    artifacts.clear(folder)
    _save(folder, state)
    config = huggingface.config_of(float_model, checkpoint)
    config["tie_word_embeddings"] = loading.head_name(float_model) not in state
    left = [name for name in blocks.linear_layers(float_model) if name not in packed]
    artifacts.write_json(
        folder / "config.json", config | {"quantization_config": _described(packed, left)}
    )
    tokenizer = export.served.exported_tokenizer()
    huggingface.finish(folder, checkpoint, tokenizer, export.served.generation)
    return {}


def weights(export: Export, model: PreTrainedModel, device: torch.device) -> Replacements:
    """Returns the means to compute each weight as the files hold it, in fp32."""
    stored, config = weight_files.mapped(export.folder), loading.load_config(export.folder)
    layers = [name.removesuffix(".weight_packed") for name in stored if name.endswith("_packed")]
    tensors = {
        f"{layer}.weight": _unpacked(stored, f"{layer}.weight", group["weights"])
        for group in config.quantization_config["config_groups"].values()
        for layer in (layers if group["targets"] == ["Linear"] else group["targets"])
    }
    names = dict(model.named_parameters(remove_duplicate=False)).keys() & stored.keys()
    return QuantizedModel(tensors, {name: stored[name] for name in names}).replacements(device)


def size_bytes(export: Export) -> int:
    """Returns the size of the files of weights."""
    return sum(file.stat().st_size for file in weight_files.find(export.folder))


def _unpacked(stored: dict[str, Tensor], name: str, described: dict[str, Any]) -> QuantizedTensor:
    """Undoes `_parts`."""
    rows, columns = stored[f"{name}_shape"].tolist()
    bits, zero_points = described["num_bits"], None
    scheme = Scheme(bits, described["group_size"] or columns, described["symmetric"])
    if not scheme.symmetric:
        down = stored[f"{name}_zero_point"].T.contiguous().flatten().view(torch.uint8)
        zero_points = tensor.unpack(down.view(columns // scheme.group_size, -1), bits)[:, :rows].T
    packed = stored[f"{name}_packed"].view(torch.uint8)
    return QuantizedTensor(packed, stored[f"{name}_scale"], zero_points, scheme)


def _parts(weight: QuantizedTensor) -> dict[str, Tensor]:
    """Returns the tensors of one layer, by what follows `weight_` in their names."""
    parts = {
        "packed": _words(weight.packed),
        "scale": weight.scales,
        "shape": torch.tensor(weight.shape),
    }
    if weight.zero_points is not None:  # They are packed down the columns.
        parts["zero_point"] = _words(tensor.pack(weight.zero_points.T, weight.scheme.bits)).T
    return parts


def _words(packed: Tensor) -> Tensor:
    lacking = -packed.shape[1] % 4
    return (pad(packed, (0, lacking)) if lacking else packed).contiguous().view(torch.int32)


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


def _described(packed: dict[str, QuantizedTensor], left: list[str]) -> dict[str, Any]:
    """Returns the `quantization_config`, as the format's own package validates and spells it."""
    from compressed_tensors.quantization import QuantizationConfig

    layers = defaultdict(list)
    for name, weight in packed.items():
        size = None if weight.scheme.group_size == weight.shape[1] else weight.scheme.group_size
        layers[weight.scheme.bits, size, weight.scheme.symmetric].append(name)
    groups = {
        f"group_{number}": {
            "targets": names if len(layers) > 1 else ["Linear"],
            "format": _LAYOUT,
            "weights": {
                "num_bits": bits,
                "type": "int",
                "symmetric": symmetric,
                "strategy": "group" if size else "channel",
                "group_size": size,
            },
        }
        for number, ((bits, size, symmetric), names) in enumerate(layers.items())
    }
    whole = {"config_groups": groups, "format": _LAYOUT, "ignore": left}
    config = QuantizationConfig.model_validate(whole | {"quantization_status": "compressed"})
    return {**config.model_dump(), "version": metadata.version("compressed-tensors")}
