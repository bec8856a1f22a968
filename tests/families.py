"""Tiny random models of the families with experts, with state-space layers and with vision."""

import pytest
import tiny
import torch
import transformers

from stages.core.errors import UserError
from stages.core.formats.openvino import families

_WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 32}
_TEXT = tiny.COMMON | _WIDE | {"num_attention_heads": 4, "num_key_value_heads": 2}
_TEXT |= {"max_position_embeddings": 512, "initializer_range": 0.06}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}
_GRANITE = {k: v for k, v in _TEXT.items() if k != "head_dim"} | {"shared_intermediate_size": 256}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
_DELTA = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2}
_DELTA |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
_DELTA |= {"rope_parameters": _MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128}
_VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
_QWEN_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
_QWEN_VISION |= {"out_hidden_size": 128, "num_position_embeddings": 16}

# Each family's model type, and its config.
TEXT = {
    "qwen3_moe": (
        "qwen3_moe",
        _TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    ),
    "mixtral": ("mixtral", _TEXT | _EXPERTS),
    "gpt_oss": ("gpt_oss", _TEXT | _EXPERTS | _SLIDING),
    "lfm2": (
        "lfm2",
        _TEXT | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    ),
    "qwen3_5_text": ("qwen3_5_text", _TEXT | _DELTA),
    "granite_dense": (
        "granitemoehybrid",
        _GRANITE
        | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "num_experts_per_tok": 0}
        | {"position_embedding_type": "rope", "logits_scaling": 2.0, "residual_multiplier": 0.5},
    ),
    "granite_hybrid": (
        "granitemoehybrid",
        _GRANITE
        | _EXPERTS
        | {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "mamba_d_state": 16}
        | {"mamba_chunk_size": 16, "position_embedding_type": "nope"},
    ),
}
_DEEP = _TEXT | {"intermediate_size": 1280}  # so that linear weights outweigh the rest
MULTIMODAL = {
    "gemma3": (
        _DEEP | _SLIDING | {"query_pre_attn_scalar": 32},
        _VISION
        | {"num_attention_heads": 2, "image_size": 32, "patch_size": 8, "vision_use_head": False},
    ),
    "qwen3_vl": (
        _DEEP | {"rope_parameters": _MROPE | {"mrope_section": [6, 5, 5]}},
        _QWEN_VISION | {"deepstack_visual_indexes": [0]},
    ),
    "qwen3_5": (_DEEP | _DELTA, _QWEN_VISION),
    "gemma4": (
        _DEEP
        | _SLIDING
        | {"global_head_dim": 64, "vocab_size_per_layer_input": tiny.VOCABULARY, "pad_token_id": 1}
        | {"hidden_size_per_layer_input": 32, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
        | {"layer_types": 2 * _SLIDING["layer_types"]},
        _VISION
        | {
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "position_embedding_size": 256,
        },
    ),
}
ALL = [*TEXT, *MULTIMODAL]  # These go through every stage, and those below do not.
_SCALED = {"attention_multiplier": 0.1, "embedding_multiplier": 3, "logits_scaling": 2.0}
_SCALED |= {"residual_multiplier": 0.5}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
_QWEN35_MOE = {k: v for k, v in _TEXT.items() if k != "intermediate_size"} | _DELTA
_QWEN35_MOE |= _QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}
_GLM = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
_GLM |= {"num_hidden_layers": 3, "attention_bias": True, "routed_scaling_factor": 2.5}
# Its queries grow after so few positions that a short text shows it.
_MINISTRAL3 = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 64.0, "beta_fast": 32.0}
_MINISTRAL3 |= {"beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_MINISTRAL3 |= {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.3}
TEXT |= {
    "granitemoe": ("granitemoe", _GRANITE | _EXPERTS | _SCALED | {"tie_word_embeddings": True}),
    "granitemoeshared": ("granitemoeshared", _GRANITE | _EXPERTS | _SCALED),
    "glm4_moe": ("glm4_moe", _TEXT | _GLM),
    "ministral": ("ministral", _TEXT | _SLIDING),
    "ministral3": ("ministral3", _TEXT | {"rope_parameters": _MINISTRAL3}),
    "olmo2": ("olmo2", {k: v for k, v in _TEXT.items() if k != "head_dim"}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", _QWEN35_MOE),
}
del TEXT["granitemoe"][1]["shared_intermediate_size"]
_PATCHES = {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
MULTIMODAL |= {
    "idefics3": (_DEEP | {"model_type": "llama"}, _VISION | _PATCHES),
    "smolvlm": (_DEEP | {"model_type": "llama"}, _VISION | _PATCHES),
    "mistral3": (
        _DEEP | {"model_type": "ministral3", "rope_parameters": _MINISTRAL3},
        _VISION | _PATCHES | {"model_type": "pixtral", "head_dim": 16},
    ),
    "qwen3_vl_moe": (MULTIMODAL["qwen3_vl"][0] | _QWEN_EXPERTS, MULTIMODAL["qwen3_vl"][1]),
    "qwen3_5_moe": (_QWEN35_MOE, _QWEN_VISION),
}
_SMOL_MARKS = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
_SMOL_MARKS |= {"global_image_token": "<global-img>"}
_SMOL_MARKS |= {"end_of_utterance_token": "<end_of_utterance>"}
_MARKS = {
    "idefics3": _SMOL_MARKS,
    "smolvlm": _SMOL_MARKS,
    "mistral3": {
        "image_token": "[IMG]",
        "image_break_token": "[IMG_BREAK]",
        "image_end_token": "[IMG_END]",
    },
    "gemma3": {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    },
    "gemma4": {
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "image_token": "<|image|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
        "audio_token": "<|audio|>",
    },
    "qwen": {
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
    },
}


def or_skip(family):
    """Returns `family`, or skips the test if it needs another version of Transformers."""
    try:
        families.require_exportable(
            TEXT[family][0] if family in TEXT else family, family in MULTIMODAL
        )
    except UserError as refusal:
        pytest.skip(str(refusal))
    return family


def model(family, **overrides):
    torch.manual_seed(0)
    kind, settings = TEXT[family]
    config = transformers.AutoConfig.for_model(kind, **settings | overrides)
    return varied(transformers.AutoModelForCausalLM.from_config(config))


def varied(made):
    """Norms of all 1 and biases of all 0 would hide faults."""
    for weight in made.requires_grad_(False).parameters():
        if weight.numel() > 1 and weight.min() == weight.max():
            weight += 0.05 * torch.randn_like(weight)
    for name, buffer in made.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer += 0.2 * torch.rand_like(buffer)
    return made.eval()


def save(folder, family, **overrides):
    """Writes a checkpoint in bf16."""
    tokenizer = tiny.tokenizer()
    if family in TEXT:
        model(family, **overrides).bfloat16().save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder
    marks = _MARKS.get(family, _MARKS["qwen"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        **tokenizer.special_tokens_map,
        chat_template=tiny.TEMPLATE,
        extra_special_tokens=marks,
    )
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()}
    if family == "gemma3":
        ids = {name.replace("_id", "_index"): one for name, one in ids.items()}
        ids["mm_tokens_per_image"] = 4
    if family == "mistral3":
        ids = {"image_token_index": ids["image_token_id"]}
    torch.manual_seed(0)
    text, vision = MULTIMODAL[family]
    config = transformers.AutoConfig.for_model(
        family, text_config=text | overrides, vision_config=vision, **ids
    )
    made = transformers.AutoModelForImageTextToText.from_config(config)
    varied(made).bfloat16().save_pretrained(folder)
    _processor(family, tokenizer).save_pretrained(folder)
    return folder


def _processor(family, tokenizer):
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
        return transformers.Gemma3Processor(images, tokenizer, image_seq_length=4)
    if family == "gemma4":
        parts = (
            transformers.Gemma4AudioFeatureExtractor(),
            transformers.Gemma4ImageProcessor(max_soft_tokens=70),
        )
        return transformers.Gemma4Processor(*parts, tokenizer, transformers.Gemma4VideoProcessor())
    if family in ("idefics3", "smolvlm"):
        sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        images = transformers.Idefics3ImageProcessor(**sizes)
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4)
    if family == "mistral3":
        images = transformers.PixtralImageProcessor(size={"longest_edge": 32}, patch_size=16)
        return transformers.PixtralProcessor(images, tokenizer, 8, spatial_merge_size=2)
    images = transformers.Qwen2VLImageProcessor(patch_size=16, min_pixels=64**2, max_pixels=96**2)
    return transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor())
