"""The towers for images and sound that llama.cpp runs: a row for each, in its names."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedConfig

Settings = dict[str, int | float]
ACTIVATIONS = {"gelu_pytorch_tanh": "gelu", "gelu": "gelu", "silu": "silu"}


@dataclass(frozen=True)
class Tower:
    """An encoder, with the projector that takes its output into the language model."""

    kind: str  # llama.cpp's name for it
    modules: tuple[str, ...]  # of the base model
    names: Mapping[str, str]  # patterns, replaced in this order, that give llama.cpp's names
    # Its keys under `clip.SENSE`, given the model's config and the processor for images.
    settings: Callable[[PreTrainedConfig, Any], Settings]
    # Whether the model's config has what llama.cpp takes for granted.
    fits: Callable[[PreTrainedConfig], bool]
    tokens: tuple[str, ...]  # that llama.cpp puts around an image or a sound
    sense: str = "vision"
    # llama.cpp shows a template only text, with a marker `{}` for each image. Where the template
    # then writes the first of these, Transformers gives the model the second.
    framing: tuple[str, str] | None = None
    embedded: Mapping[str, str] = field(default_factory=dict)  # tensors that are a token's vector
    in_ollama: bool = False  # Given another kind, Ollama 0.24 fails, even on text.

    def config(self, whole: PreTrainedConfig) -> Any:
        """Returns the tower's own part of the model's config, if the model has this tower."""
        return getattr(whole, f"{self.sense}_config", None)


def _encoder(tower: PreTrainedConfig, epsilon: float) -> Settings:
    return {
        "embedding_length": tower.hidden_size,
        "feed_forward_length": getattr(tower, "intermediate_size", 4 * tower.hidden_size),
        "block_count": getattr(tower, "depth", None) or tower.num_hidden_layers,
        "attention.head_count": getattr(tower, "num_heads", None) or tower.num_attention_heads,
        "attention.layer_norm_epsilon": epsilon,
    }


def _siglip(tower: PreTrainedConfig, pooled: int) -> Settings:
    sizes = {"image_size": tower.image_size, "patch_size": tower.patch_size}
    return _encoder(tower, tower.layer_norm_eps) | sizes | {"projector.scale_factor": pooled}


def _gemma3(config: PreTrainedConfig, _: Any) -> Settings:
    side = config.vision_config.image_size // config.vision_config.patch_size
    return _siglip(config.vision_config, side // math.isqrt(config.mm_tokens_per_image))


def _smolvlm(config: PreTrainedConfig, images: Any) -> Settings:
    """An image is scaled to its longest edge and cut into tiles, or with 0 only seen whole."""
    edge, tower = images.size["longest_edge"], config.vision_config
    is_tiled = images.do_image_splitting and edge > tower.image_size
    return _siglip(tower, config.scale_factor) | {"preproc_image_size": edge if is_tiled else 0}


def _qwen3(config: PreTrainedConfig, _: Any) -> Settings:
    tower = config.vision_config
    return _encoder(tower, 1e-6) | {
        "image_size": math.isqrt(tower.num_position_embeddings) * tower.patch_size,
        "patch_size": tower.patch_size,
        "spatial_merge_size": tower.spatial_merge_size,
    }


def _gemma4(config: PreTrainedConfig, _: Any) -> Settings:
    tower = config.vision_config
    return _encoder(tower, tower.rms_norm_eps) | {
        "image_size": tower.patch_size * tower.pooling_kernel_size,  # It must be there, unread.
        "patch_size": tower.patch_size,
        "projector.scale_factor": tower.pooling_kernel_size,
    }


def _gemma4_audio(config: PreTrainedConfig, _: Any) -> Settings:
    tower = config.audio_config
    bins = tower.subsampling_conv_channels[0]  # The model is built for as many as that.
    return _encoder(tower, tower.rms_norm_eps) | {"num_mel_bins": bins}


def _pixtral(config: PreTrainedConfig, _: Any) -> Settings:
    tower = config.vision_config
    sizes = {"image_size": tower.image_size, "patch_size": tower.patch_size}
    return _encoder(tower, 1e-5) | sizes | {"spatial_merge_size": config.spatial_merge_size}


def _siglip_fits(config: PreTrainedConfig) -> bool:
    """llama.cpp takes a square MLP for that of an old file, and swaps its layers."""
    tower = config.vision_config
    return tower.hidden_act in ACTIVATIONS and tower.intermediate_size != tower.hidden_size


def _qwen3_fits(config: PreTrainedConfig) -> bool:
    tower = config.vision_config
    merged = tower.spatial_merge_size, tower.temporal_patch_size
    return tower.hidden_act in ACTIVATIONS and merged == (2, 2)


def _gemma4_fits(config: PreTrainedConfig) -> bool:
    tower = config.vision_config
    heads = tower.num_attention_heads
    return (
        tower.hidden_activation in ACTIVATIONS
        and (tower.num_key_value_heads, tower.head_dim * heads) == (heads, tower.hidden_size)
        and tower.rope_parameters == {"rope_type": "default", "rope_theta": 100}
    )


def _gemma4_audio_fits(config: PreTrainedConfig) -> bool:
    tower = config.audio_config
    fixed = {"hidden_act": "silu", "conv_kernel_size": 5, "residual_weight": 0.5}
    fixed |= {"attention_chunk_size": 12, "attention_context_left": 13, "rms_norm_eps": 1e-6}
    fixed |= {"attention_context_right": 0, "attention_logit_cap": 50}
    return all(getattr(tower, name) == value for name, value in fixed.items())


def _pixtral_fits(config: PreTrainedConfig) -> bool:
    tower = config.vision_config
    return (
        (tower.model_type, config.vision_feature_layer) == ("pixtral", -1)
        and ACTIVATIONS.get(config.projector_hidden_act) == "gelu"
        and tower.hidden_act in ACTIVATIONS
        and tower.rope_parameters == {"rope_type": "default", "rope_theta": 10_000}
    )


_SIGLIP = {
    r"^(vision_tower\.)?(vision_model\.)?(?=embed|encoder|post_|head)": "v.",
    r"embeddings\.(patch|position)_embedding": r"\1_embd",
    "encoder.layers": "blk",
    r"self_attn\.(\w+)_proj": r"attn_\1",
    "layer_?norm": "ln",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
}
_GEMMA3 = Tower(
    "gemma3",
    ("vision_tower", "multi_modal_projector"),
    _SIGLIP | {"multi_modal_projector.mm_": "mm.", "projection_weight": "projection.weight"},
    _gemma3,
    _siglip_fits,
    ("<start_of_image>", "<end_of_image>"),
    framing=("{}", "\n\n{}\n\n"),
    in_ollama=True,
)
_SMOLVLM = Tower(
    "idefics3",
    ("vision_model", "connector"),
    _SIGLIP | {"connector.modality_projection.proj": "mm.model.fc"},
    _smolvlm,
    _siglip_fits,
    ("<fake_token_around_image>", "<global-img>"),
    framing=("User: {}", "User:{}"),
    in_ollama=True,
)
_QWEN3 = Tower(
    "qwen3vl_merger",
    ("visual",),
    {
        "visual.merger.linear_fc1": "mm.0",
        "visual.merger.linear_fc2": "mm.2",
        "merger.norm": "post_ln",
        "visual": "v",
        "patch_embed.proj": "patch_embd",
        "pos_embed": "position_embd",
        "blocks": "blk",
        r"norm(\d)": r"ln\1",
        "attn.qkv": "attn_qkv",
        "attn.proj": "attn_out",
        "mlp.linear_fc1": "ffn_up",
        "mlp.linear_fc2": "ffn_down",
        "_merger_list|linear_": "",
    },
    _qwen3,
    _qwen3_fits,
    ("<|vision_start|>", "<|vision_end|>"),
)
_GEMMA4 = Tower(
    "gemma4v",
    ("vision_tower", "embed_vision"),
    {
        "embed_vision.embedding_projection": "mm.input_projection",
        "vision_tower": "v",
        "patch_embedder.input_proj": "patch_embd",
        "patch_embedder.position_embedding_table": "position_embd.weight",
        "encoder.layers": "blk",
        r"\.linear\.": ".",
        "self_attn.o_proj": "attn_out",
        "self_attn.": "attn_",
        "mlp.": "ffn_",
        r"_proj\.": ".",
        "input_layernorm": "ln1",
        "post_attention_layernorm": "attn_post_norm",
        "pre_feedforward_layernorm": "ln2",
        "post_feedforward_layernorm": "ffn_post_norm",
    },
    _gemma4,
    _gemma4_fits,
    ("<|image>", "<image|>"),
)
_GEMMA4_AUDIO = Tower(
    "gemma4a",
    ("audio_tower", "embed_audio"),
    {
        "embed_audio.embedding_projection": "mm.a.input_projection",
        "audio_tower": "a",
        r"subsample_conv_projection\.layer(\d)(\.conv)?": r"conv1d.\1",
        "subsample_conv_projection.input_proj_linear": "input_projection",
        "output_proj": "pre_encode.out",
        "layers": "blk",
        r"\.linear\.": ".",
        r"feed_forward2\.(\w+)": r"feed_forward1.\1_1",
        "feed_forward1.ffw_layer_1": "ffn_up",
        "feed_forward1.ffw_layer_2": "ffn_down",
        "feed_forward1.pre_layer_norm": "ffn_norm",
        "feed_forward1.post_layer_norm": "ffn_post_norm",
        "self_attn.per_dim_scale": "per_dim_scale.weight",
        "self_attn.relative_k_proj": "attn_k_rel",
        "self_attn.post": "attn_out",
        r"self_attn\.(\w)_proj": r"attn_\1",
        "lconv1d.conv_norm": "norm_conv",
        "lconv1d.pre_layer_norm": "conv_norm",
        "lconv1d.linear_start": "conv_pw1",
        "lconv1d.depthwise_conv1d": "conv_dw",
        "lconv1d.linear_end": "conv_pw2",
        "norm_(pre|post)_attn": r"attn_\1_norm",
        "norm_out": "ln2",
    },
    _gemma4_audio,
    _gemma4_audio_fits,
    ("<|audio>", "<audio|>"),
    sense="audio",
)
_PIXTRAL = Tower(
    "pixtral",
    ("vision_tower", "multi_modal_projector"),
    {
        "multi_modal_projector.norm": "mm.input_norm",
        "multi_modal_projector": "mm",
        r"\.merging_layer|linear_": "",
        "vision_tower": "v",
        "patch_conv": "patch_embd",
        "ln_pre": "pre_ln",
        "transformer.layers": "blk",
        "attention_norm": "ln1",
        "ffn_norm": "ln2",
        "attention.o_proj": "attn_out",
        r"attention\.(\w)_proj": r"attn_\1",
        r"feed_forward\.(\w+)_proj": r"ffn_\1",
    },
    _pixtral,
    _pixtral_fits,
    ("[IMG_BREAK]", "[IMG_END]"),
    embedded={"v.token_embd.img_break": "[IMG_BREAK]"},
    in_ollama=True,
)

# By the type of the whole model.
TOWERS: dict[str, tuple[Tower, ...]] = {
    "gemma3": (_GEMMA3,),
    "gemma4": (_GEMMA4, _GEMMA4_AUDIO),
    "idefics3": (_SMOLVLM,),
    "smolvlm": (_SMOLVLM,),
    "mistral3": (_PIXTRAL,),
    "qwen3_5": (_QWEN3,),
    "qwen3_5_moe": (_QWEN3,),
    "qwen3_vl": (_QWEN3,),
    "qwen3_vl_moe": (_QWEN3,),
}
