"""Which tensors a GGUF file holds, and how each is made of the model's weights."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

import gguf
import torch
from gguf import MODEL_ARCH
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from stages.core.formats.gguf import architecture

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# These rotate neighbouring channels together, where Transformers pairs the halves of a head.
_INTERLEAVED = (MODEL_ARCH.LLAMA, MODEL_ARCH.GRANITE, MODEL_ARCH.SMOLLM3)
_ADD_ONE_IN_NORMS = (MODEL_ARCH.GEMMA3, MODEL_ARCH.QWEN35)
_OF_AN_EXPERT = re.compile(r"(?<=\.experts)\.\d+")
_RENAMED = {
    "language_model.": "",
    "dt_bias": "dt_proj.bias",
    "shared_mlp.output_linear": "mlp.down_proj",
}
_GATE_AND_UP = "shared_mlp.input_linear"


@dataclass(frozen=True)
class Entry:
    """One tensor of the file."""

    sources: list[str]  # the weight's name, or for experts that of each
    shape: tuple[int, ...]
    rows: Tensor | slice  # of each source, in the file's order
    heads: Tensor | None = None  # the order in which it holds equal runs of columns
    offset: int = 0  # that the model adds to it
    is_log_of_decay: bool = False

    @property
    def run(self) -> int:
        """So many columns stay together, so a grid's blocks must divide that."""
        return self.shape[-1] // (1 if self.heads is None else len(self.heads))

    def of_floats(self, weight: Tensor) -> Tensor:
        """Returns the values that the file holds for a source that is not quantized."""
        if self.is_log_of_decay:
            return -weight.float().exp()
        weight = weight[:, 0] if weight.ndim == 3 else weight
        return weight.float() + self.offset if self.offset else weight

    def arranged(self, source: Tensor) -> Tensor:
        """Returns the file's part of a source, which may be the bytes of its rows."""
        chosen = source[self.rows]
        if self.heads is None:
            return chosen.contiguous()
        return chosen.reshape(len(chosen), len(self.heads), -1)[:, self.heads].flatten(1)

    def undone(self, held: Tensor) -> Tensor:
        """Returns the source's `rows`, given the values that the file holds for them."""
        if self.heads is not None:
            held = held.view(len(held), len(self.heads), -1)[:, self.heads.argsort()].flatten(1)
        if self.is_log_of_decay:
            return held.neg().log()
        return held - self.offset if self.offset else held


def of(model: PreTrainedModel) -> dict[str, Entry]:
    """Returns the entries by their names in the file. The model needs no weights."""
    config = model.config.get_text_config()
    kind = architecture.ARCHITECTURES[config.model_type]
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    parts: dict[str, list[Entry]] = defaultdict(list)
    for source, weight in model.named_parameters():
        key = _OF_AN_EXPERT.sub("", source)
        for old, new in _RENAMED.items():
            key = key.replace(old, new)
        shape = tuple(weight.shape[::2] if weight.ndim == 3 else weight.shape)  # a convolution's
        made = {key: _entry(config, Entry([source], shape, slice(None)))}
        if _GATE_AND_UP in key:
            halves = zip(("gate", "up"), torch.arange(len(weight)).chunk(2), strict=True)
            made = {
                key.replace(_GATE_AND_UP, f"mlp.{half}_proj"): Entry(
                    [source], (len(rows), shape[1]), rows
                )
                for half, rows in halves
            }
        for name, entry in made.items():
            parts[names.get_name(name, (".weight", ".bias"))].append(entry)
    return {name: _stacked(entries) for name, entries in parts.items()}


def _stacked(entries: list[Entry]) -> Entry:
    first, sources = entries[0], [entry.sources[0] for entry in entries]
    if not _OF_AN_EXPERT.search(sources[0]):
        return first
    return replace(first, sources=sources, shape=(len(entries), *first.shape))


def _entry(config: PreTrainedConfig, plain: Entry) -> Entry:
    kind, (name,) = architecture.ARCHITECTURES[config.model_type], plain.sources
    if kind in _INTERLEAVED and re.search(r"\.[qk]_proj\.", name):
        pairs = torch.arange(plain.shape[0]).view(-1, 2, architecture.head_size(config) // 2)
        return replace(plain, rows=pairs.mT.flatten())
    if ".linear_attn." in name:
        return plain if name.endswith("norm.weight") else _of_a_delta_layer(config, plain)
    return replace(plain, offset=int(kind in _ADD_ONE_IN_NORMS and name.endswith("norm.weight")))


def _of_a_delta_layer(config: PreTrainedConfig, plain: Entry) -> Entry:
    """Transformers keeps the value heads of one key together, and llama.cpp deals them out."""
    count, (name,) = config.linear_num_value_heads, plain.sources
    heads = torch.arange(count).view(config.linear_num_key_heads, -1).T.flatten()
    if "out_proj" in name:
        return plain if count == config.linear_num_key_heads else replace(plain, heads=heads)
    rows = torch.arange(plain.shape[0])  # The values come last.
    values = count if len(rows) == count else count * config.linear_value_head_dim
    rows[-values:] = rows[-values:].view(count, -1)[heads].flatten()
    return replace(plain, rows=rows, is_log_of_decay=name.endswith("A_log"))
