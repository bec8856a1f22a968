"""llama.cpp runs a tiny random model of each family, in each form that is published, as we do."""

import json
from functools import partial

import families
import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from codes import TEXT, export_in, logits, mixed
from test_as_runtimes_read import like_gemma
from test_files import LLAMA, needs_llama_cpp, with_splitter, written
from test_served import serving

from benchmarks import in_memory, llama_cpp
from stages.core.data import examples, tokenization
from stages.core.errors import UserError
from stages.core.formats.gguf import architecture, vocabulary
from stages.core.model import forward, loading, streaming
from stages.core.quant import artifact
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.settings import Compress

CPU = torch.device("cpu")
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
    weights = export.entry.reader.weights(export, model, CPU)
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


# These have norms after their branches, or layers that no other family has.
@pytest.mark.parametrize("form", ["olmo2", "gemma4 A4B", "qwen3_5_moe", "glm4_moe"])
def test_gptq_with_its_column_scales_beats_plain_rounding_in_the_file(tmp_path, form):
    # Gemma's sharp attention would spread one tie between experts to a third of the tokens.
    untied = {"top_k_experts": 4} if "top_k_experts" in FORMS[form] else {}
    checkpoint = families.save(tmp_path / "model", form.split()[0], **FORMS[form] | untied)
    export = export_in(tmp_path, "gguf-codes", checkpoint)
    load = partial(loading.load_mapped, checkpoint)
    tokens = tokenization.load_tokenizer(checkpoint).encode(TEXT)
    text = examples.join([examples.Example(np.int32(tokens), np.ones(len(tokens), bool))] * 4)
    original, distances = logits(checkpoint, QuantizedModel(), tokens), {}
    for init in ("rtn", "gptq"):
        (work := tmp_path / init).mkdir()
        settings = Compress(init=init, group_size=32)
        codes = artifact.read(in_memory.compress_in(work, load, text, settings, CPU))
        file = written(export.folder, checkpoint, codes)
        distances[init] = distance(rounded := read_back(export, tokens), original)
    assert distances["gptq"] < 0.9 * distances["rtn"]
    if llama_cpp.is_installed():
        assert distance(llama_cpp.tokens_and_logits(file, TEXT)[1], rounded) < 0.04


@needs_llama_cpp
def test_llama_server_prints_the_marks_of_gemmas_calls(tmp_path):
    tokenizer = like_gemma()
    tokenizer.add_tokens(['<|"|>', "<|turn>"], special_tokens=True)
    marks = tokenizer.convert_tokens_to_ids(['<|"|>', "<|turn>"])
    families.save(tmp_path, "gemma4", **_LARGE_GEMMA4)
    tokenizer.save_pretrained(tmp_path)
    with serving(file := written(tmp_path, tmp_path, QuantizedModel())) as post:
        replies = [
            post("/completion", prompt=[9], n_predict=1, logit_bias=[[m, 99]]) for m in marks
        ]
    assert [reply["content"] for reply in replies] == ['<|"|>', ""]
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.merges"].contents() == ["▁ ▁", "▁▁ ▁▁"]


def test_known_words_may_skip_the_merges_if_the_merges_would_make_them():
    tokenizer = with_splitter("gpt-4o", False)
    (backend := tokenizer.backend_tokenizer).model.ignore_merges = True
    assert vocabulary.rules(tokenizer, LLAMA).splitter == "gpt-4o"
    described = json.loads(backend.to_str())
    del described["model"]["merges"][-1]
    lacking = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(described))
    )
    with pytest.raises(UserError, match="would give the model other tokens"):
        vocabulary.rules(lacking, LLAMA)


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
