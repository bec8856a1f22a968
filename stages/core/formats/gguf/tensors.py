"""Which tensors a GGUF file holds, and how each is made of the model's weights."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from stages.core.errors import UserError
from stages.core.formats.gguf import architecture, families

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_OF_AN_EXPERT = re.compile(r"(?<=\.experts)\.\d+")
_WRAPPER = re.compile(r"(language_model|text_model)\.")
# Spellings that the `gguf` package knows, for those that it does not.
_RENAMED = {
    "block_sparse_moe": "mlp",
    "dt_bias": "dt_proj.bias",
    "correction_bias": "correction.bias",
    "sinks": "sinks.weight",
    "layer_scalar": "layer_scalar.weight",
    "output_linear": "down_proj",
}
# Names within a block that its map cannot give.
_IN_THE_FILE = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_proj.weight": "ffn_gate_up_exps.weight",  # Gemma 4's two lie in one tensor.
    "experts.up_proj.weight": "ffn_gate_up_exps.weight",
    "fc.weight": "nextn.eh_proj.weight",
    "pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "norm.weight": "nextn.shared_head_norm.weight",
}
_IN_A_BLOCK = re.compile(r"model\.layers\.(\d+)\.(.+)")
_NORM = re.compile(r"norm(_embedding|_hidden)?\.weight$")
_EXACT = ("ffn_gate_inp", "ssm_conv1d", "ssm_norm")  # llama.cpp wants these matrices in fp32.


@dataclass(frozen=True)
class Entry:
    """One tensor of the file."""

    sources: list[str]  # the weight's name, or for experts those of each in turn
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


def weights_of(model: PreTrainedModel) -> dict[str, Tensor]:
    """Returns the model's parameters, and the buffers that its checkpoint holds."""
    saved = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved}
    return {name: weight.data for name, weight in model.named_parameters()} | buffers


def of(model: PreTrainedModel) -> dict[str, Entry]:
    """Returns the entries by their names in the file. The model needs no weights."""
    return of_weights(model.config.get_text_config(), weights_of(model))


def of_weights(config: PreTrainedConfig, weights: Mapping[str, Tensor]) -> dict[str, Entry]:
    """Returns the entries for these weights, which may include those of a draft block."""
    names = gguf.get_tensor_name_map(families.of(config).architecture, config.num_hidden_layers + 1)
    parts: dict[str, list[Entry]] = defaultdict(list)
    for source, weight in weights.items():
        shape = tuple(weight.shape[::2] if weight.ndim == 3 else weight.shape)  # a convolution's
        for key, entry in _parts(config, Entry([source], shape, slice(None))):
            block = _IN_A_BLOCK.fullmatch(key)
            if block and block[2] in _IN_THE_FILE:
                name = f"blk.{block[1]}.{_IN_THE_FILE[block[2]]}"
            elif not (name := names.get_name(key, (".weight", ".bias"))):
                raise UserError(f"llama.cpp has no place for {source}. {families.WITHOUT}")
            parts[name].append(entry)
    count = families.expert_count(config)
    return {name: _stacked(entries, count) for name, entries in parts.items()}


def is_matrix(name: str, entry: Entry) -> bool:
    """Whether llama.cpp takes the tensor in another type than fp32."""
    is_exact = any(part in name for part in _EXACT)
    return len(entry.shape) > 1 and name.endswith(".weight") and not is_exact


def _stacked(entries: list[Entry], experts: int) -> Entry:
    first, sources = entries[0], [entry.sources[0] for entry in entries]
    if not _OF_AN_EXPERT.search(sources[0]):
        return first
    rows, *columns = first.shape
    return replace(
        first, sources=sources, shape=(experts, rows * len(entries) // experts, *columns)
    )


def _parts(config: PreTrainedConfig, plain: Entry) -> Iterator[tuple[str, Entry]]:
    """Yields what the file makes of a weight, each under a name that the `gguf` package knows."""
    key = _OF_AN_EXPERT.sub("", _WRAPPER.sub("", plain.sources[0]))
    shared = "mlp.shared_experts" if families.expert_count(config) else "mlp"
    for old, new in (_RENAMED | {"shared_mlp": shared}).items():
        key = key.replace(old, new)
    if not (fused := re.search(r"input_linear|(?<=experts\.)gate_up_proj", key)):
        yield key, _entry(config, plain)
        return
    # Granite has the gate's rows before the others, and gpt-oss has them in turns.
    rows = torch.arange(plain.shape[0])
    halves = rows.chunk(2) if fused[0] == "input_linear" else (rows[::2], rows[1::2])
    for layer, half in zip(("gate_proj", "up_proj"), halves, strict=True):
        entry = replace(plain, shape=(len(half), *plain.shape[1:]), rows=half)
        yield key.replace(fused[0], layer), entry


def _entry(config: PreTrainedConfig, plain: Entry) -> Entry:
    family, (name,) = families.of(config), plain.sources
    if family.interleaves and re.search(r"\.[qk]_proj\.", name):
        pairs = torch.arange(plain.shape[0]).view(-1, 2, architecture.head_size(config) // 2)
        return replace(plain, rows=pairs.mT.flatten())
    if name.endswith((".mamba.A_log", ".mamba.D")):
        return replace(plain, shape=(*plain.shape, 1), is_log_of_decay=name.endswith("A_log"))
    if name.endswith(".mamba.norm.weight"):
        return replace(plain, shape=(1, *plain.shape))  # in one group
    if name.endswith(".shared_expert_gate.weight"):
        return replace(plain, shape=plain.shape[1:])
    if ".linear_attn." in name:
        return plain if name.endswith("norm.weight") else _of_a_delta_layer(config, plain)
    return replace(plain, offset=family.norm_offset if _NORM.search(name) else 0)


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
