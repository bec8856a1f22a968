"""Describes a model's architecture in GGUF's terms, or refuses one that llama.cpp would misread.

This is what all families have: sizes and rotary positions. `families` has the rest. A `config` is
that of the text, unless it is called `whole`.
"""

import math
from typing import Any

import gguf
import torch
from gguf import MODEL_ARCH
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from stages.core.formats.gguf import families
from stages.core.formats.gguf.families import Keys

# The settings of YaRN that llama.cpp assumes, and by architecture those that may differ. It ends
# gpt-oss's ramp at whole channels, as for all other models, and no key of a file changes that.
_USUAL_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "mscale": 1}
_USUAL_YARN |= {"mscale_all_dim": 0, "attention_factor": 0}
_FREE_IN_YARN = {
    MODEL_ARCH.MISTRAL3: ("beta_fast", "beta_slow", "mscale_all_dim"),
    MODEL_ARCH.GPT_OSS: ("truncate",),
}
_NEVER_TURNED = 1e30  # as the divisor of a frequency


def require_known(config: PreTrainedConfig) -> None:
    """Returns if llama.cpp would compute with the file what Transformers computes."""
    _keys(config)


def describe(writer: Any, whole: PreTrainedConfig, draft_blocks: int = 0) -> None:
    """Adds the sizes and constants of the architecture."""
    keys = _keys(whole.get_text_config())
    if draft_blocks:
        keys["block_count"] += draft_blocks
        keys["nextn_predict_layers"] = draft_blocks
    # Qwen3-VL adds features of an image to its first blocks too.
    if added := getattr(getattr(whole, "vision_config", None), "deepstack_visual_indexes", None):
        keys["num_deepstack_layers"] = len(added)
    for key, value in keys.items():
        if "." in key:  # The `gguf` package does not know it.
            writer.add_float32(f"{writer.arch}.{key}", value)
        else:
            getattr(writer, f"add_{key}")(value)


def _keys(config: PreTrainedConfig) -> Keys:
    family = families.of(config)
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    biases = getattr(config, "attention_bias", False) or getattr(config, "mlp_bias", False)
    traits = {
        f"the activation {activation}": activation != family.activation,
        "biases in its attention or MLPs": biases and not family.takes_biases,
    }
    families.refuse(config, traits)
    keys = {
        "context_length": context_length(config),
        "vocab_size": config.vocab_size,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", None),
        "head_count": config.num_attention_heads,
        "head_count_kv": _last_block(config).num_key_value_heads,
        "key_length": head_size(config),
        "value_length": head_size(config),
        "layer_norm_rms_eps": config.rms_norm_eps,
    }
    for part in (_positions, *family.parts):
        keys |= part(config)
    return {key: value for key, value in keys.items() if value is not None}


def context_length(config: PreTrainedConfig) -> int:
    """Returns how far llama.cpp computes what Transformers does.

    It gives only some families a sliding window. For Phi it chooses the frequencies by the size of
    its context, and not by that of the text, so a longer context would change short answers too.
    """
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    is_cut = "sliding_attention" in kinds and not families.of(config).has_window
    window = is_cut and getattr(config, "sliding_window", None)
    short = _rope(config)["rope_type"] == "longrope" and _short_context(config)
    # A config often keeps the length from before its positions were stretched.
    rope, longest = _rope(config), config.max_position_embeddings
    if rope["rope_type"] in ("linear", "yarn") and rope.get("original_max_position_embeddings"):
        longest = max(longest, _stretch(config) * _short_context(config))
    return int(min(filter(None, (window, short, longest))))


def head_size(config: PreTrainedConfig) -> int:
    """Returns the channels of one head, in the layers that attend to all earlier tokens."""
    size = getattr(_last_block(config), "head_dim", 0)
    return int(size or config.hidden_size // config.num_attention_heads)


def queries_per_key(config: PreTrainedConfig) -> int:
    """Returns how many heads share their keys in the first block, or 0 if that has no keys."""
    heads = _keys(config)["head_count_kv"]
    first = heads[0] if isinstance(heads, list) else heads
    return int(first and config.num_attention_heads // first)


def constants(config: PreTrainedConfig) -> dict[str, Tensor]:
    """Returns the tensors that a file holds and the model does not: divisors of the frequencies."""
    rope, size = _rope(config), head_size(config)
    match rope["rope_type"]:
        case "longrope":
            return {
                f"rope_factors_{kind}.weight": torch.tensor(rope[f"{kind}_factor"]).float()
                for kind in ("long", "short")
            }
        case "llama3":
            plain = rope["rope_theta"] ** (-torch.arange(0, size, 2) / size)
            return {"rope_freqs.weight": plain / ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")[0]}
        case "proportional":
            divisors = torch.full([size // 2], _NEVER_TURNED)
            divisors[: int(rope.get("partial_rotary_factor", 1) * size // 2)] = rope.get(
                "factor", 1
            )
            return {"rope_freqs.weight": divisors}
    return {}


def _positions(config: PreTrainedConfig) -> Keys:
    family, rope = families.of(config), _rope(config)
    free, scaling = _FREE_IN_YARN.get(family.architecture, ()), rope["rope_type"]
    unusual = [key for key, usual in _USUAL_YARN.items() if rope.get(key) not in (None, usual)]
    is_unknown = scaling not in family.scalings or (scaling == "yarn" and set(unusual) - set(free))
    families.refuse(config, {f"this kind of {scaling} rotary scaling": is_unknown})
    share = 1 if scaling == "proportional" else rope.get("partial_rotary_factor", 1)
    keys: Keys = {
        "rope_dimension_count": int(head_size(config) * share),
        "rope_freq_base": float(rope["rope_theta"]),
    }
    if scaling in ("linear", "yarn"):
        keys["rope_scaling_type"] = gguf.RopeScalingType(scaling)
        keys["rope_scaling_factor"] = _stretch(config)
    if scaling in ("yarn", "longrope"):
        keys["rope_scaling_orig_ctx_len"] = _short_context(config)
    if scaling == "longrope":
        usual = math.sqrt(1 + math.log(max(1, _stretch(config))) / math.log(_short_context(config)))
        keys["rope_scaling_attn_factors"] = float(rope.get("attention_factor") or usual)
    if family.architecture == MODEL_ARCH.MISTRAL3:  # Its queries also grow with their position.
        damping = rope.get("mscale") and rope.get("mscale_all_dim")
        keys |= {
            "rope_scaling_orig_ctx_len": _short_context(config),
            "rope_scaling_yarn_beta_fast": float(rope.get("beta_fast") or _USUAL_YARN["beta_fast"]),
            "rope_scaling_yarn_beta_slow": float(rope.get("beta_slow") or _USUAL_YARN["beta_slow"]),
            "rope_scaling_yarn_log_mul": float(damping or 0),
            "attn_temperature_scale": float(rope.get("llama_4_scaling_beta") or 0),
        }
        # Ollama 0.24 reads the same under other names.
        keys["rope.scaling_beta"] = keys["attn_temperature_scale"]
        keys["rope.scaling.mscale"] = 1.0
        keys["rope.scaling.mscale_all_dim"] = keys["rope_scaling_yarn_log_mul"]
    return keys


def _last_block(config: PreTrainedConfig) -> Any:
    """Returns the last block's config. Gemma 4's blocks differ, and that one has full attention."""
    return config.per_layer_config[-1] if getattr(config, "is_heterogeneous", False) else config


def _rope(config: PreTrainedConfig) -> dict[str, Any]:
    """Returns the rotary settings of the layers that attend to all earlier tokens."""
    rope = config.rope_parameters or {"rope_type": "default", "rope_theta": 1e4}
    return dict(rope.get("full_attention", rope))


def _short_context(config: PreTrainedConfig) -> int:
    key = "original_max_position_embeddings"
    return int(_rope(config).get(key) or getattr(config, key, config.max_position_embeddings))


def _stretch(config: PreTrainedConfig) -> float:
    """Returns the factor by which the rotary scaling lengthens the context."""
    implied = config.max_position_embeddings / _short_context(config)
    return float(_rope(config).get("factor") or implied)
