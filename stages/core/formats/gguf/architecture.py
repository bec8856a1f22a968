"""Describes a model's architecture in GGUF's terms, or refuses one that llama.cpp would misread."""

import math
from typing import Any

import gguf
import torch
from gguf import MODEL_ARCH
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from stages.core.errors import UserError

# By the model type of the text's config. Of a multimodal model, only the language model goes out.
ARCHITECTURES = {
    "llama": MODEL_ARCH.LLAMA,
    "mistral": MODEL_ARCH.LLAMA,
    "mixtral": MODEL_ARCH.LLAMA,
    "smollm3": MODEL_ARCH.SMOLLM3,
    "granite": MODEL_ARCH.GRANITE,
    "granitemoehybrid": MODEL_ARCH.GRANITE,
    "gemma3_text": MODEL_ARCH.GEMMA3,
    "phi3": MODEL_ARCH.PHI3,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
    "qwen3_moe": MODEL_ARCH.QWEN3MOE,
    "qwen3_5_text": MODEL_ARCH.QWEN35,
}
WITHOUT = "Take the GGUF entries out of export.formats."
_PLAIN_YARN = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
_BLOCKS_OF_GEMMA_27B = 62  # by which llama.cpp knows that model's scale of attention


def require_known(config: PreTrainedConfig) -> None:
    """Returns if llama.cpp would compute with the file what Transformers computes."""
    if (kind := config.model_type) not in ARCHITECTURES:
        raise UserError(
            f"GGUF is written for {', '.join(ARCHITECTURES)} models, and this one is {kind}. "
            f"{WITHOUT}"
        )
    rope, architecture = _rope(config), ARCHITECTURES[kind]
    is_plain_yarn = {key for key, value in rope.items() if value is not None} <= _PLAIN_YARN
    known_rope = {
        "default": True,
        "linear": kind != "phi3",
        "llama3": architecture == MODEL_ARCH.LLAMA,
        "longrope": kind == "phi3",
        "yarn": is_plain_yarn and kind != "phi3",
    }
    is_gemma = kind == "gemma3_text"
    activation = config.hidden_activation if is_gemma else config.hidden_act
    biases = getattr(config, "attention_bias", False) and kind.startswith(("qwen3", "gemma"))
    traits = {
        f"the activation {activation}": activation != ("gelu_pytorch_tanh" if is_gemma else "silu"),
        f"this kind of {rope['rope_type']} rotary scaling": not known_rope.get(rope["rope_type"]),
        "biases in its attention": biases,
    }
    if trait := next((t for t, has in (traits | _own_traits(config)).items() if has), None):
        raise UserError(f"llama.cpp cannot run a {kind} model with {trait}. {WITHOUT}")


def _own_traits(config: PreTrainedConfig) -> dict[str, Any]:
    """Returns whether the model has each thing that llama.cpp lacks for its family alone."""
    match config.model_type:
        case "qwen3_moe":
            dense = config.mlp_only_layers or config.decoder_sparse_step != 1
            shares = "experts whose shares do not add up to 1"
            return {
                "dense blocks among those with experts": dense,
                shares: not config.norm_topk_prob,
            }
        case "granitemoehybrid":
            states = any("attention" not in kind or "linear" in kind for kind in config.layer_types)
            return {"state-space layers": states, "experts": config.num_local_experts}
        case "smollm3":
            usual = [int(number % 4 != 3) for number in range(config.num_hidden_layers)]
            given = config.no_rope_layers[: len(usual)]
            return {"positions left out of other blocks than every fourth": given != usual}
        case "gemma3_text":
            wide = config.num_hidden_layers == _BLOCKS_OF_GEMMA_27B
            scalar = config.hidden_size // config.num_attention_heads if wide else config.head_dim
            local = config.rope_parameters.get("sliding_attention", {})
            return {
                "an irregular order of layers": not _period(config),
                "this scale of attention": config.query_pre_attn_scalar != scalar,
                "rotary scaling in its local layers": local.get("rope_type", "default")
                != "default",
                "attention in both directions": config.use_bidirectional_attention,
            }
        case "qwen3_5_text":
            uneven = config.linear_key_head_dim != config.linear_value_head_dim
            irregular = not _period(config)
            return {"an irregular order of layers": irregular, "keys unlike its values": uneven}
    return {}


def describe(writer: Any, config: PreTrainedConfig) -> None:
    """Adds the sizes and constants of the architecture."""
    size, kind = head_size(config), config.model_type
    writer.add_context_length(context_length(config))
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    inner = getattr(config, "shared_intermediate_size", None) or config.intermediate_size
    writer.add_feed_forward_length(inner)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _describe_positions(writer, config)
    if kind in ("mixtral", "qwen3_moe"):
        writer.add_expert_count(
            config.num_local_experts if kind == "mixtral" else config.num_experts
        )
        writer.add_expert_used_count(config.num_experts_per_tok)
    if kind == "qwen3_moe":
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if ARCHITECTURES[kind] == MODEL_ARCH.GRANITE:
        writer.add_attention_scale(float(config.attention_multiplier))
        writer.add_embedding_scale(float(config.embedding_multiplier))
        writer.add_residual_scale(float(config.residual_multiplier))
        writer.add_logit_scale(float(config.logits_scaling))
        writer.add_rope_scaling_finetuned(
            getattr(config, "position_embedding_type", "rope") == "rope"
        )
    if kind == "gemma3_text" and "sliding_attention" in config.layer_types:
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(_period(config))
        writer.add_rope_freq_base_swa(
            float(config.rope_parameters["sliding_attention"]["rope_theta"])
        )
    if cap := getattr(config, "final_logit_softcapping", None):
        writer.add_final_logit_softcapping(float(cap))
    if kind == "qwen3_5_text":
        writer.add_full_attention_interval(_period(config))
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)


def context_length(config: PreTrainedConfig) -> int:
    """Returns how far llama.cpp computes what Transformers does.

    It gives only Gemma a sliding window. For Phi it chooses the frequencies by the size of its
    context, and not by that of the text, so a longer context would change short answers too.
    """
    window = config.model_type != "gemma3_text" and getattr(config, "sliding_window", None)
    short = _rope(config)["rope_type"] == "longrope" and _short_context(config)
    # A config often keeps the length from before its positions were stretched.
    rope, longest = _rope(config), config.max_position_embeddings
    if rope["rope_type"] in ("linear", "yarn") and rope.get("original_max_position_embeddings"):
        longest = max(longest, _stretch(config) * _short_context(config))
    return int(min(filter(None, (window, short, longest))))


def head_size(config: PreTrainedConfig) -> int:
    """Returns the channels of one attention head."""
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def constants(config: PreTrainedConfig) -> dict[str, Tensor]:
    """Returns the tensors that a file holds and the model does not: divisors of the frequencies."""
    rope, size = _rope(config), head_size(config)
    if rope["rope_type"] == "longrope":
        factors = {kind: torch.tensor(rope[f"{kind}_factor"]).float() for kind in ("long", "short")}
        return {f"rope_factors_{kind}.weight": values for kind, values in factors.items()}
    if rope["rope_type"] != "llama3":
        return {}
    plain = rope["rope_theta"] ** (-torch.arange(0, size, 2) / size)
    return {"rope_freqs.weight": plain / ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")[0]}


def _describe_positions(writer: Any, config: PreTrainedConfig) -> None:
    rope = _rope(config)
    writer.add_rope_dimension_count(int(head_size(config) * rope.get("partial_rotary_factor", 1)))
    writer.add_rope_freq_base(float(rope["rope_theta"]))
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(_stretch(config))
    if rope["rope_type"] in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(_short_context(config))
    if rope["rope_type"] == "longrope":
        usual = math.sqrt(1 + math.log(max(1, _stretch(config))) / math.log(_short_context(config)))
        writer.add_rope_scaling_attn_factors(float(rope.get("attention_factor") or usual))
    if config.model_type == "qwen3_5_text":
        writer.add_rope_dimension_sections([*rope.get("mrope_section", (11, 11, 10)), 0][:4])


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


def _period(config: PreTrainedConfig) -> int:
    """Returns N if every Nth block and no other has full attention, and else 0."""
    full = [kind == "full_attention" for kind in config.layer_types]
    period = [*full, True].index(True) + 1
    return period * (full == [not (number + 1) % period for number in range(len(full))])
