"""The tensors that a checkpoint holds and Transformers does not load, such as a draft head."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedConfig

from stages.core.model import loading, weight_files
from stages.core.pipeline import artifacts

# What a checkpoint in FP8 rounds its activations and its KV cache with.
OF_ACTIVATIONS = re.compile(
    r"([._](input|activation|output)|\.(q|k|v|kv))_(scale(_ub)?|zero_point)$"
)
_FILE = "model-extra.safetensors"
_MTP = re.compile(r"(^|\.)mtp(_\w+)?\.")
_LAYER = re.compile(r"(?:model\.)?(?:language_model\.)?(?:model\.)?layers\.(\d+)\.")


def tensors(checkpoint: Path) -> dict[str, Tensor]:
    """Returns them under the checkpoint's own names, as maps of their files.

    A file beside the model's counts too, unless it is a backup, and so has weights of the model.
    """
    model = loading.on_meta(loading.load_config(checkpoint))
    stored = weight_files.read(weight_files.find(checkpoint))
    extra = {name: stored[name] for name in loading.unknown(model, stored)}
    for file in weight_files.beside(checkpoint):
        if len(loading.unknown(model, more := weight_files.read([file]))) == len(more):
            extra = more | extra
    return extra


def draft_head(checkpoint: Path, rotated: bool) -> dict[str, Tensor]:
    """Returns those of them that make up a head for speculative decoding, if it fits the export.

    It reads the last hidden states and shares the embeddings and the head, so it is of no use to a
    `rotated` model. Column scales stay within a block. Tuning can only make its guesses worse,
    which costs speed, since the model checks each one.
    """
    config = loading.load_config(checkpoint)
    extra = {} if rotated else tensors(checkpoint)
    return {name: weight for name, weight in extra.items() if is_of_draft_head(name, config)}


def is_of_draft_head(name: str, config: PreTrainedConfig) -> bool:
    """Whether an unloaded tensor is under `mtp`, or in a layer after the model's last."""
    layer = _LAYER.match(name)
    is_extra_layer = layer and int(layer[1]) >= config.get_text_config().num_hidden_layers
    return bool(is_extra_layer or _MTP.search(name)) and not OF_ACTIVATIONS.search(name)


def add_to(folder: Path, extra: Mapping[str, Tensor]) -> None:
    """Adds such tensors to the checkpoint in `folder`, where vLLM finds them."""
    if not extra:
        return
    save_file({n: w.contiguous() for n, w in extra.items()}, folder / _FILE, {"format": "pt"})
    if (file := folder / weight_files.INDEX).exists():
        index = json.loads(file.read_bytes())
        index["weight_map"] |= dict.fromkeys(extra, _FILE)
        index["metadata"]["total_size"] += sum(weight.nbytes for weight in extra.values())
        artifacts.write_json(file, index)
