"""llama.cpp runs a tiny random model of each family, in each form that is published, as we do."""

import families
import pytest
import torch
import transformers
from codes import TEXT, export_in, logits, mixed
from test_files import written

from benchmarks import llama_cpp
from stages.core.data import tokenization
from stages.core.errors import UserError
from stages.core.formats.gguf import architecture
from stages.core.model import forward, loading, streaming
from stages.core.quant.artifact import QuantizedModel

_NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
_GEMMA4 = {"sliding_window": 8, "global_head_dim": 64, "final_logit_softcapping": 3.0}
_GEMMA4 |= {"intermediate_size": 256, "initializer_range": 0.04}
_LARGE_GEMMA4 = _GEMMA4 | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
_LARGE_GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_LARGE_GEMMA4 |= {"use_bidirectional_attention": "vision", "num_hidden_layers": 2}
_LARGE_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"]}
# By a name in `families`, and then any word: what differs from that model.
FORMS = {
    "granitemoe": {},
    "granitemoeshared": {},
    "granite_hybrid": {"residual_multiplier": 0.5, "logits_scaling": 2.0},
    "granite_hybrid dense": _NO_EXPERTS | {"position_embedding_type": "rope"},
    "granite_hybrid stateless": {"layer_types": ["attention"] * 2},
    "idefics3": {},
    "smolvlm": {},
    "qwen3_vl": {"intermediate_size": 256},
    "qwen3_vl_moe": {},
    "qwen3_5_moe": {},
    "gemma4 E2B": _GEMMA4 | {"use_double_wide_mlp": True},
    "gemma4 A4B": _LARGE_GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "gpt_oss": {"sliding_window": 8, "head_dim": 64},
    "glm4_moe": {"use_qk_norm": True},
    "glm4_moe grouped": {"n_routed_experts": 8, "n_group": 2, "norm_topk_prob": False},
    "ministral": {},
    "mistral3": {"intermediate_size": 256},
    "olmo2": {},
}


@torch.no_grad()
def read_back(export, tokens):
    model = loading.load_mapped(export.served.checkpoint)
    weights = export.entry.reader.weights(export, model, torch.device("cpu"))
    return streaming.stream(model, weights)(torch.tensor([tokens]), use_cache=False).logits[0]


def distance(logits, expected):
    """Rounded activations can send a token to another expert, so a few tokens do not count."""
    return torch.tensor(list(map(forward.relative_error, logits, expected))).quantile(0.8)


@pytest.mark.parametrize("form", FORMS)
def test_the_reader_and_llama_cpp_compute_what_was_written(tmp_path, form):
    checkpoint = families.save(tmp_path / "model", form.split()[0], **FORMS[form])
    export = export_in(tmp_path, "gguf-codes", checkpoint)
    tokens = tokenization.load_tokenizer(checkpoint).encode(TEXT)
    for codes, allowed in [(QuantizedModel(), 0.01), (mixed(checkpoint), 0.04)]:
        file, expected = (
            written(export.folder, checkpoint, codes),
            logits(checkpoint, codes, tokens),
        )
        assert distance(read_back(export, tokens), expected) < 0.01
        if llama_cpp.is_installed():
            their_tokens, their_logits = llama_cpp.tokens_and_logits(file, TEXT)
            assert their_tokens == tokens
            assert distance(their_logits, expected) < allowed


_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
_YARN |= {"original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    ("kind", "settings", "trait"),
    [
        ("granitemoehybrid", {"mamba_n_groups": 2}, "several groups"),
        ("granitemoehybrid", {"mamba_expand": 1}, "not twice as wide"),
        ("granitemoehybrid", {"mamba_proj_bias": True}, "biases in its state-space"),
        ("granitemoehybrid", {"time_step_limit": (0.0, 1.0)}, "limits on its time steps"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "both directions"),
        ("gemma4_text", {"num_kv_shared_layers": 5}, "irregular order"),
        ("gemma4_text", {"vocab_size_per_layer_input": 100}, "only some tokens"),
        ("gpt_oss", {"layer_types": ["full_attention"] * 36}, "irregular order"),
        ("gpt_oss", {"tie_word_embeddings": True}, "tied"),
        ("glm4_moe", {"n_shared_experts": 0}, "no shared expert"),
        ("olmo2", {"attention_bias": True}, "biases"),
        ("olmo2", {"tie_word_embeddings": True}, "tied"),
        ("olmo2", {"rope_parameters": _YARN | {"truncate": False}}, "yarn rotary scaling"),
        ("ministral3", {"rope_parameters": _YARN | {"mscale": 0.7}}, "yarn rotary scaling"),
        ("qwen3_vl_moe_text", {"mlp_only_layers": [0]}, "dense blocks"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(kind, settings, trait):
    architecture.require_known(transformers.AutoConfig.for_model(kind))
    with pytest.raises(UserError, match=f"cannot run a {kind} model with .*{trait}"):
        architecture.require_known(transformers.AutoConfig.for_model(kind, **settings))
