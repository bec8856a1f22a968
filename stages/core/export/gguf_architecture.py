"""Describes a model's architecture in GGUF's terms, or refuses one that llama.cpp would misread."""

from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from stages.core.errors import UserError

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "mixtral": gguf.MODEL_ARCH.LLAMA,
    "granite": gguf.MODEL_ARCH.GRANITE,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
}
WITHOUT = "Take gguf out of export.formats."
# These rotate neighbouring channels together, where Transformers pairs the halves of a head.
_INTERLEAVED = (gguf.MODEL_ARCH.LLAMA, gguf.MODEL_ARCH.GRANITE)
_PLAIN_YARN = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}


def require_known(config: PreTrainedConfig) -> None:
    """Returns if llama.cpp would compute with the file what Transformers computes."""
    if (kind := config.model_type) not in ARCHITECTURES:
        raise UserError(
            f"GGUF is written for {', '.join(ARCHITECTURES)} models, and this one is {kind}. "
            f"{WITHOUT}"
        )
    rope, interleaved = config.rope_parameters, ARCHITECTURES[kind] in _INTERLEAVED
    known_rope = {"default": True, "linear": True, "llama3": interleaved}
    known_rope["yarn"] = {key for key, one in rope.items() if one is not None} <= _PLAIN_YARN
    experts = kind == "qwen3_moe"
    traits = {
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        f"this kind of {rope['rope_type']} rotary scaling": not known_rope.get(rope["rope_type"]),
        "biases in its attention": kind.startswith("qwen3") and config.attention_bias,
        "dense blocks among those with experts": experts
        and (config.mlp_only_layers or config.decoder_sparse_step != 1),
        "experts whose shares do not add up to 1": experts and not config.norm_topk_prob,
    }
    if trait := next((name for name, found in traits.items() if found), None):
        raise UserError(f"llama.cpp cannot run a {kind} model with {trait}. {WITHOUT}")


def describe(writer: Any, config: PreTrainedConfig) -> None:
    """Adds the sizes and constants of the architecture."""
    size, rope = head_size(config), config.rope_parameters
    # llama.cpp gives these architectures no sliding window, so it is right only that far.
    window = getattr(config, "sliding_window", None) or config.max_position_embeddings
    writer.add_context_length(min(window, config.max_position_embeddings))
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(float(rope["rope_theta"]))
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(float(rope["factor"]))
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(
            rope.get("original_max_position_embeddings") or config.max_position_embeddings
        )
    if config.model_type == "mixtral":
        writer.add_expert_count(config.num_local_experts)
    if config.model_type == "qwen3_moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if config.model_type in ("mixtral", "qwen3_moe"):
        writer.add_expert_used_count(config.num_experts_per_tok)
    if config.model_type == "granite":
        writer.add_attention_scale(float(config.attention_multiplier))
        writer.add_embedding_scale(float(config.embedding_multiplier))
        writer.add_residual_scale(float(config.residual_multiplier))
        writer.add_logit_scale(float(config.logits_scaling))


def head_size(config: PreTrainedConfig) -> int:
    """Returns the channels of one attention head."""
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def frequency_divisors(config: PreTrainedConfig) -> Tensor | None:
    """Returns by what Llama 3's scaling divides each rotary frequency, if the model has that."""
    rope, size = config.rope_parameters, head_size(config)
    if rope["rope_type"] != "llama3":
        return None
    plain = rope["rope_theta"] ** (-torch.arange(0, size, 2) / size)
    return torch.as_tensor(plain / ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")[0])


def row_order(config: PreTrainedConfig, name: str, rows: int) -> Tensor | slice:
    """Returns the order in which the file holds the rows of the weight or bias of that name."""
    rotated = name.rsplit(".", 2)[-2] in ("q_proj", "k_proj")
    if rotated and ARCHITECTURES[config.model_type] in _INTERLEAVED:
        return torch.arange(rows).view(-1, 2, head_size(config) // 2).mT.flatten()
    return slice(None)
