"""Which type `llama-quantize` gives each tensor, under each name of a whole file.

It gives some kinds of tensor a finer type than the name's, and a coarser one never. Where that
depends on the importance matrix, the smaller of the two counts here.
"""

import re

from transformers import PreTrainedConfig

from stages.core.formats.gguf import writer
from stages.core.formats.gguf.grids import GRIDS
from stages.core.formats.gguf.tensors import Entry

# For rows that 256 does not divide.
_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1"}


def of(entries: dict[str, Entry], config: PreTrainedConfig, kind: str) -> dict[str, str]:
    """Returns each entry's type, in its file of that `kind`."""
    head = "output.weight" if "output.weight" in entries else "token_embd.weight"
    values = [name for name in entries if re.search(r"attn_(v|qkv)\.weight", name)]
    types = {}
    for name, entry in entries.items():
        chosen = re.sub("_[SML]$", "", kind)
        if name == head and kind != "Q8_0":
            chosen = "Q6_K"
        elif name in values:
            chosen = _of_values(kind, values.index(name), len(values), config) or chosen
        elif "ffn_down" in name:
            chosen = _of_down(kind, int(name.split(".")[1]), config.num_hidden_layers) or chosen
        elif "attn_output" in name:
            chosen = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(kind, chosen)
        if entry.shape[-1] % GRIDS[chosen].block:
            chosen = _FALLBACKS.get(chosen, "Q8_0")
        types[name] = chosen if writer.is_matrix(name, entry) else "F32"
    return types


def _of_values(kind: str, number: int, count: int, config: PreTrainedConfig) -> str | None:
    is_narrow = config.num_attention_heads >= 4 * config.num_key_value_heads
    return {
        "Q2_K_S": "Q4_K" if is_narrow else None,
        "Q2_K": "Q4_K" if is_narrow else "Q3_K",
        "Q3_K_M": "Q5_K" if number < 2 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if number < 4 else None,
        **dict.fromkeys(["IQ4_NL", "IQ4_XS"], "Q5_K" if is_narrow else None),
        **dict.fromkeys(["Q4_K_M", "Q5_K_M"], "Q6_K" if _is_favoured(number, count) else None),
    }.get(kind)


def _of_down(kind: str, number: int, count: int) -> str | None:
    return {
        "Q2_K_S": "Q4_K" if number < count // 8 else None,
        "Q2_K": "Q3_K",
        "Q3_K_M": "Q5_K" if number < count // 16 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if number < count // 8 else None,
        **dict.fromkeys(["Q4_K_M", "Q5_K_M"], "Q6_K" if _is_favoured(number, count) else None),
    }.get(kind)


def _is_favoured(number: int, count: int) -> bool:
    """Whether the block is in the first or last eighth, or is every third of those between."""
    return not count // 8 <= number < 7 * count // 8 or (number - count // 8) % 3 == 2
