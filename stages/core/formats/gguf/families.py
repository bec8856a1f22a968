"""The families that GGUF is written for: llama.cpp's architecture for each, and how it is built.

A row lists the family's parts. Each is a function of the text's config that returns its keys in
the file, under the names of `GGUFWriter.add_NAME`, or refuses what llama.cpp would compute
otherwise than Transformers.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from gguf import MODEL_ARCH, ExpertGatingFuncType
from transformers import PreTrainedConfig

from stages.core.errors import UserError

WITHOUT = "Take the GGUF entries out of export.formats."
Keys = dict[str, Any]
_SLIDING, _FULL, _STATE = "sliding_attention", "full_attention", "linear_attention"
_IRREGULAR = "an irregular order of layers"
_BLOCKS_OF_GEMMA_27B = 62  # by which llama.cpp knows that model's scale of attention


@dataclass(frozen=True)
class Family:
    """One row of the table."""

    architecture: MODEL_ARCH
    parts: tuple[Callable[[PreTrainedConfig], Keys], ...] = ()
    scalings: tuple[str, ...] = ("default", "linear", "yarn")  # of the rotary positions
    activation: str = "silu"
    takes_biases: bool = False  # that `attention_bias` or `mlp_bias` asks for
    # llama.cpp rotates neighbouring channels together, where Transformers pairs a head's halves.
    interleaves: bool = False
    norm_offset: int = 0  # what the model adds to its norms' weights, and llama.cpp does not
    has_window: bool = False  # llama.cpp slides one. Otherwise a window ends the file's context.
    drafts: bool = False  # llama.cpp runs its draft head


def refuse(config: PreTrainedConfig, traits: Mapping[str, object]) -> None:
    """Refuses the model if it has any of the `traits`, each of which completes "a model with"."""
    if trait := next((name for name, holds in traits.items() if holds), None):
        raise UserError(f"llama.cpp cannot run a {config.model_type} model with {trait}. {WITHOUT}")


def expert_count(config: PreTrainedConfig) -> int:
    """Returns how many experts a block chooses among, or 0."""
    count = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    return int(count or 0) * bool(getattr(config, "enable_moe_block", True))


def experts_per_token(config: PreTrainedConfig) -> int:
    """Returns how many of them a token passes."""
    count = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    return int(count or 0)


def _experts(config: PreTrainedConfig) -> Keys:
    if not expert_count(config):
        return {}
    width = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
    return {
        "expert_count": expert_count(config),
        "expert_used_count": experts_per_token(config),
        "expert_feed_forward_length": width,
        "expert_shared_feed_forward_length": getattr(
            config, "shared_expert_intermediate_size", None
        ),
    }


def _qwen_experts(config: PreTrainedConfig) -> Keys:
    is_mixed = config.mlp_only_layers or config.decoder_sparse_step != 1
    add_up = getattr(config, "norm_topk_prob", True) or config.model_type != "qwen3_moe"
    shares = "experts whose shares do not add up to 1"
    refuse(config, {"dense blocks among those with experts": is_mixed, shares: not add_up})
    return _experts(config)


def _glm_experts(config: PreTrainedConfig) -> Keys:
    refuse(config, {"no shared expert": not config.n_shared_experts})
    groups = {"expert_group_count": config.n_group, "expert_group_used_count": config.topk_group}
    return (groups if config.topk_group < config.n_group else {}) | {
        "expert_shared_count": config.n_shared_experts,
        "leading_dense_block_count": config.first_k_dense_replace,
        "expert_gating_func": ExpertGatingFuncType.SIGMOID,
        "expert_weights_scale": float(config.routed_scaling_factor),
        "expert_weights_norm": bool(config.norm_topk_prob),
    }


def _granite(config: PreTrainedConfig) -> Keys:
    """Its `shared_mlp` is the shared expert, or without experts the only MLP."""
    width = "expert_shared_feed_forward_length" if expert_count(config) else "feed_forward_length"
    shared = getattr(config, "shared_intermediate_size", None)
    return ({width: shared} if shared else {}) | {
        "attention_scale": float(config.attention_multiplier),
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": float(config.residual_multiplier),
        "logit_scale": float(config.logits_scaling),
        "rope_scaling_finetuned": getattr(config, "position_embedding_type", "rope") == "rope",
    }


def _mamba(config: PreTrainedConfig) -> Keys:
    inner, limits = config.mamba_expand * config.hidden_size, config.time_step_limit
    traits = {
        "state-space layers that are not twice as wide as the model": config.mamba_expand != 2,
        "a state whose size does not divide their width": inner % config.mamba_d_state,
        # llama.cpp normalizes each group, and Transformers all of them together.
        "several groups in its state-space layers": config.mamba_n_groups != 1,
        "biases in its state-space layers": config.mamba_proj_bias,
        "limits on its time steps": limits and tuple(limits) != (0, math.inf),
    }
    refuse(config, traits)
    heads = [config.num_key_value_heads * (kind != _STATE) for kind in config.layer_types]
    return {
        "head_count_kv": heads,
        "ssm_conv_kernel": config.mamba_d_conv,
        "ssm_state_size": config.mamba_d_state,
        "ssm_group_count": config.mamba_n_groups,
        "ssm_time_step_rank": config.mamba_n_heads,
        "ssm_inner_size": inner,
    }


def _delta_net(config: PreTrainedConfig) -> Keys:
    is_uneven = config.linear_key_head_dim != config.linear_value_head_dim
    refuse(config, {_IRREGULAR: not _period(config), "keys unlike its values": is_uneven})
    return {
        "full_attention_interval": _period(config),
        "ssm_conv_kernel": config.linear_conv_kernel_dim,
        "ssm_state_size": config.linear_key_head_dim,
        "ssm_group_count": config.linear_num_key_heads,
        "ssm_time_step_rank": config.linear_num_value_heads,
        "ssm_inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }


def _axes(config: PreTrainedConfig) -> Keys:
    """The frequencies are dealt out to time, height and width."""
    usual = (11, 11, 10) if config.model_type.startswith("qwen3_5") else (24, 20, 20)
    sections = config.rope_parameters.get("mrope_section", usual)
    return {"rope_dimension_sections": [*sections, 0][:4]}


def _smollm3(config: PreTrainedConfig) -> Keys:
    usual = [int(number % 4 != 3) for number in range(config.num_hidden_layers)]
    given = config.no_rope_layers[: len(usual)]
    refuse(config, {"positions left out of other blocks than every fourth": given != usual})
    return {}


def _gemma(config: PreTrainedConfig) -> Keys:
    local = config.rope_parameters.get(_SLIDING, {})
    traits = {
        "rotary scaling in its local layers": local.get("rope_type", "default") != "default",
        "attention in both directions": config.use_bidirectional_attention in (True, "all"),
    }
    refuse(config, traits)
    cap = config.final_logit_softcapping
    keys = {"final_logit_softcapping": float(cap)} if cap else {}
    if _SLIDING not in config.layer_types:
        return keys
    window = {"sliding_window": config.sliding_window, "sliding_window_pattern": _period(config)}
    return keys | window | {"rope_freq_base_swa": float(local["rope_theta"])}


def _gemma3(config: PreTrainedConfig) -> Keys:
    is_wide = config.num_hidden_layers == _BLOCKS_OF_GEMMA_27B
    scalar = config.hidden_size // config.num_attention_heads if is_wide else config.head_dim
    is_scaled = config.query_pre_attn_scalar != scalar
    refuse(config, {_IRREGULAR: not _period(config), "this scale of attention": is_scaled})
    return {}


def _gemma4(config: PreTrainedConfig) -> Keys:
    """Its local and its global layers have heads of their own, and the last may borrow keys."""
    kinds, blocks = config.layer_types, list(config.per_layer_config)
    first = len(kinds) - config.num_kv_shared_layers  # of those that borrow
    sizes = {(kind, block.head_dim) for kind, block in zip(kinds, blocks, strict=True)}
    is_misled = first < len(kinds) and kinds[max(first - 2, 0) : first] != [_SLIDING, _FULL]
    has_few_rows = config.vocab_size_per_layer_input != config.vocab_size
    traits = {
        _IRREGULAR: _SLIDING not in kinds or len(sizes) > 2 or is_misled,
        "embeddings for only some tokens": config.hidden_size_per_layer_input and has_few_rows,
    }
    refuse(config, traits)
    doubled = [config.use_double_wide_mlp and number >= first for number in range(len(kinds))]
    widths = [config.intermediate_size * (1 + is_double) for is_double in doubled]
    heads = [block.num_key_value_heads for block in blocks]
    local = ("key_length_swa", "value_length_swa", "rope_dimension_count_swa")
    return dict.fromkeys(local, dict(sizes)[_SLIDING]) | {
        "sliding_window_pattern": [kind == _SLIDING for kind in kinds],
        "shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
        "feed_forward_length": widths if len(set(widths)) > 1 else widths[0],
        "head_count_kv": heads if len(set(heads)) > 1 else heads[0],
    }


def _gpt_oss(config: PreTrainedConfig) -> Keys:
    traits = {
        _IRREGULAR: _period(config) < 2,
        "no biases in its attention": not config.attention_bias,
    }
    refuse(config, traits)
    return {"sliding_window": config.sliding_window, "sliding_window_pattern": _period(config)}


def _olmo2(config: PreTrainedConfig) -> Keys:
    usual = config.hidden_size // config.num_attention_heads
    refuse(config, {"heads of this size": getattr(config, "head_dim", usual) != usual})
    return {}


def _own_head(config: PreTrainedConfig) -> Keys:
    refuse(config, {"a head that is tied to its embeddings": config.tie_word_embeddings})
    return {}


def _period(config: PreTrainedConfig) -> int:
    """Returns N if every Nth block and no other has full attention, and else 0."""
    full = [kind == _FULL for kind in config.layer_types]
    period = [*full, True].index(True) + 1
    return period * (full == [not (number + 1) % period for number in range(len(full))])


_LIKE_LLAMA = Family(MODEL_ARCH.LLAMA, takes_biases=True, interleaves=True)
_LLAMA = replace(_LIKE_LLAMA, scalings=(*_LIKE_LLAMA.scalings, "llama3"))
_GRANITE = replace(_LIKE_LLAMA, architecture=MODEL_ARCH.GRANITE, parts=(_granite,))
_GRANITE_MOE = replace(_GRANITE, architecture=MODEL_ARCH.GRANITE_MOE, parts=(_experts, _granite))
_GEMMA = Family(MODEL_ARCH.GEMMA3, activation="gelu_pytorch_tanh", has_window=True)
_QWEN35 = Family(MODEL_ARCH.QWEN35, (_delta_net, _axes), norm_offset=1, drafts=True)

# By the model type of the text's config, so a multimodal model is its language model's family.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral": _LLAMA,
    "ministral3": replace(_LIKE_LLAMA, architecture=MODEL_ARCH.MISTRAL3),
    "mixtral": replace(_LLAMA, parts=(_experts,)),
    "smollm3": Family(MODEL_ARCH.SMOLLM3, (_smollm3,), interleaves=True),
    "granite": _GRANITE,
    "granitemoe": _GRANITE_MOE,
    "granitemoeshared": _GRANITE_MOE,
    "granitemoehybrid": replace(
        _GRANITE, architecture=MODEL_ARCH.GRANITE_HYBRID, parts=(_experts, _granite, _mamba)
    ),
    "gemma3_text": replace(_GEMMA, parts=(_gemma, _gemma3), norm_offset=1),
    "gemma4_text": replace(
        _GEMMA,
        architecture=MODEL_ARCH.GEMMA4,
        parts=(_experts, _gemma, _gemma4),
        scalings=("proportional",),
    ),
    "glm4_moe": Family(MODEL_ARCH.GLM4_MOE, (_experts, _glm_experts), takes_biases=True),
    "gpt_oss": Family(
        MODEL_ARCH.GPT_OSS, (_experts, _gpt_oss, _own_head), takes_biases=True, has_window=True
    ),
    "olmo2": Family(MODEL_ARCH.OLMO2, (_olmo2, _own_head)),
    "phi3": Family(MODEL_ARCH.PHI3, scalings=("default", "longrope"), takes_biases=True),
    "qwen2": Family(MODEL_ARCH.QWEN2, takes_biases=True),
    "qwen3": Family(MODEL_ARCH.QWEN3),
    "qwen3_moe": Family(MODEL_ARCH.QWEN3MOE, (_qwen_experts,)),
    "qwen3_vl_text": Family(MODEL_ARCH.QWEN3VL, (_axes,)),
    "qwen3_vl_moe_text": Family(MODEL_ARCH.QWEN3VLMOE, (_qwen_experts, _axes)),
    "qwen3_5_text": _QWEN35,
    "qwen3_5_moe_text": replace(
        _QWEN35, architecture=MODEL_ARCH.QWEN35MOE, parts=(_experts, _delta_net, _axes)
    ),
}


def of(config: PreTrainedConfig) -> Family:
    """Returns the family of a text's config, or refuses one that is not in the table."""
    if config.model_type not in FAMILIES:
        raise UserError(
            f"GGUF is written for {', '.join(FAMILIES)} models, and this one is "
            f"{config.model_type}. {WITHOUT}"
        )
    if config.model_type == "granitemoehybrid" and _STATE not in config.layer_types:
        return _GRANITE_MOE if expert_count(config) else _GRANITE
    return FAMILIES[config.model_type]
