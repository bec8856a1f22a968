"""Which type `llama-quantize` gives each tensor, under each name of a whole file.

It gives some kinds of tensor another type than the name's. Where that depends on the importance
matrix, the smaller of the two counts here.
"""

import re

from transformers import PreTrainedConfig

from stages.core.formats.gguf import architecture, families, writer
from stages.core.formats.gguf.codebooks import CODEBOOK_GRIDS
from stages.core.formats.gguf.grids import GRIDS
from stages.core.formats.gguf.tensors import Entry

# For rows that 256 does not divide.
_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1"}
_FALLBACKS |= dict.fromkeys(["IQ4_XS", *CODEBOOK_GRIDS], "IQ4_NL")
# By the file's name, the finer type of some tensors in a file of 2 bits.
_RAISED = {"IQ2_XXS": "Q2_K", "IQ2_XS": "Q2_K", "IQ2_M": "IQ3_S"}
# The names whose head has 5 bits, and the type of their embeddings if those are not the head.
_EMBEDDINGS = _RAISED | {"IQ3_XXS": "IQ3_S"}
_ATTENTION_OUTPUTS = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}
_ATTENTION_OUTPUTS |= {"IQ2_M": "IQ3_S", "IQ3_XXS": "IQ3_S", "IQ3_M": "Q4_K"}


def of(entries: dict[str, Entry], config: PreTrainedConfig, kind: str) -> dict[str, str]:
    """Returns each entry's type, in its file of that `kind`."""
    head = "output.weight" if "output.weight" in entries else "token_embd.weight"
    values = [name for name in entries if re.search(r"attn_(v|qkv)\.weight", name)]
    downs = [name for name in entries if re.search(r"ffn_down.*\.weight", name)]
    blocks = 1 + max(int(name.split(".")[1]) for name in entries if name.startswith("blk."))
    usual = kind.replace("_M", "_S") if kind.startswith("IQ") else re.sub("_[SML]$", "", kind)
    types = {}
    for name, entry in entries.items():
        chosen, width = usual, entry.shape[-1]
        if name.removeprefix("per_layer_") == head and kind != "Q8_0":
            chosen = "Q5_K" if kind in _EMBEDDINGS and not width % GRIDS["Q5_K"].block else "Q6_K"
        elif name.endswith("token_embd.weight"):
            chosen = _EMBEDDINGS.get(kind, usual)
        elif name in values:
            chosen = _of_values(kind, values.index(name), len(values), config) or usual
        elif name in downs and kind in _RAISED:  # Here it counts tensors, and not blocks.
            chosen = _RAISED[kind] if downs.index(name) < blocks // 8 else usual
        elif name in downs:
            chosen = _of_down(kind, int(name.split(".")[1]), blocks) or usual
        elif "attn_output" in name:
            chosen = _ATTENTION_OUTPUTS.get(kind, usual)
        elif kind == "IQ3_XXS" and re.search(r"attn_[qk]\.weight", name):
            chosen = "IQ2_S"
        if width % GRIDS[chosen].block:
            chosen = _FALLBACKS.get(chosen, "Q8_0")
        chosen = "F16" if name == "per_layer_model_proj.weight" else chosen
        types[name] = chosen if writer.is_matrix(name, entry) else "F32"
    return types


def _of_values(kind: str, number: int, count: int, config: PreTrainedConfig) -> str | None:
    is_narrow = architecture.queries_per_key(config) >= 4
    if kind in _RAISED:
        return "Q4_K" if is_narrow or families.expert_count(config) >= 4 else _RAISED[kind]
    return {
        **dict.fromkeys(["Q2_K_S", "IQ3_XXS", "IQ3_S"], "Q4_K" if is_narrow else None),
        "IQ3_M": "Q4_K",
        "Q2_K": "Q4_K" if is_narrow else "Q3_K",
        "Q3_K_M": "Q5_K" if number < 2 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if number < 4 else None,
        **dict.fromkeys(["IQ4_NL", "IQ4_XS"], "Q5_K" if is_narrow else None),
        **dict.fromkeys(["Q4_K_M", "Q5_K_M"], "Q6_K" if _is_favoured(number, count) else None),
    }.get(kind)


def _of_down(kind: str, number: int, count: int) -> str | None:
    return {
        **dict.fromkeys(["Q2_K_S", "IQ3_M"], "Q4_K" if number < count // 8 else None),
        "Q2_K": "Q3_K",
        "Q3_K_M": "Q5_K" if number < count // 16 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if number < count // 8 else None,
        **dict.fromkeys(["Q4_K_M", "Q5_K_M"], "Q6_K" if _is_favoured(number, count) else None),
    }.get(kind)


def _is_favoured(number: int, count: int) -> bool:
    """Whether the block is in the first or last eighth, or is every third of those between."""
    return not count // 8 <= number < 7 * count // 8 or (number - count // 8) % 3 == 2
