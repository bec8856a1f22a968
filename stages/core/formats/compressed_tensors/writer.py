"""Writes a model's codes as a compressed-tensors checkpoint, for Transformers and vLLM.

Its `pack-quantized` layout is ours, read as 32-bit words. The embeddings and the head go out as
their levels in fp16, since those programs expect floats there.
"""

from collections import defaultdict
from importlib import metadata
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedTokenizerBase

from stages.core.model import blocks, huggingface, loading
from stages.core.model.generation_config import Settings
from stages.core.pipeline import artifacts
from stages.core.quant import schemes, tensor
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.tensor import QuantizedTensor

_LAYOUT = "pack-quantized"
_ROWS_AT_ONCE = 4096


def write(
    folder: Path,
    checkpoint: Path,
    model: QuantizedModel,
    tokenizer: PreTrainedTokenizerBase,
    generation: Settings,
) -> None:
    """Writes the checkpoint, with this tokenizer and these settings for generation."""
    float_model = model.applied_to(loading.load_mapped(checkpoint))
    tables, state, packed = schemes.embeddings(float_model), float_model.state_dict(), {}
    if float_model.get_output_embeddings().weight is float_model.get_input_embeddings().weight:
        del state[loading.head_name(float_model)]
    for name, weight in model.tensors.items():
        if name in tables:
            state[name] = _levels(weight)
        else:
            del state[name]
            packed[name.removesuffix(".weight")] = weight
            state |= {f"{name}_{key}": part for key, part in _parts(weight).items()}

    artifacts.clear(folder)
    _save(folder, state)
    config = huggingface.config_of(float_model, checkpoint)
    config["tie_word_embeddings"] = loading.head_name(float_model) not in state
    left = [name for name in blocks.linear_layers(float_model) if name not in packed]
    artifacts.write_json(
        folder / "config.json", config | {"quantization_config": _described(packed, left)}
    )
    huggingface.finish(folder, checkpoint, tokenizer, generation)
    print(f"{folder}: {sum(part.nbytes for part in state.values()) / 1e6:.1f} MB")


def _parts(weight: QuantizedTensor) -> dict[str, Tensor]:
    """Returns the tensors of one layer, by what follows `weight_` in their names."""
    found = {
        "packed": _words(weight.packed),
        "scale": weight.scales,
        "shape": torch.tensor(weight.shape),
    }
    if weight.zero_points is not None:  # They are packed down the columns.
        found["zero_point"] = _words(tensor.pack(weight.zero_points.T, weight.scheme.bits)).T
    return found


def _words(packed: Tensor) -> Tensor:
    lacking = -packed.shape[1] % 4
    return (pad(packed, (0, lacking)) if lacking else packed).contiguous().view(torch.int32)


def _levels(weight: QuantizedTensor) -> Tensor:
    levels = torch.empty(weight.shape, dtype=torch.float16)
    for start in range(0, len(levels), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        levels[rows] = weight.map(itemgetter(rows)).dequantize()
    return levels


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
