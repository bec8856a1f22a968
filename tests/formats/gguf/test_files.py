"""A GGUF file holds the model. If llama.cpp is there, it runs the files too."""

import io
import re

import families
import gguf
import pytest
import sentencepiece
import tiny
import torch
import transformers
from codes import TEXT, logits, mixed

from benchmarks import llama_cpp
from stages.core.data import tokenization
from stages.core.formats.gguf import vocabulary, writer
from stages.core.model import forward, generation_config, loading
from stages.core.quant.artifact import QuantizedModel

needs_llama_cpp = pytest.mark.skipif(not llama_cpp.is_installed(), reason="no llama.cpp")
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e3, "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
_YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0}
MODELS = {
    "llama": {"rope_parameters": _LLAMA3, "attention_bias": True},
    "mistral": {"sliding_window": 128, "rope_parameters": _YARN | {"rope_type": "linear"}},
    "granite": {"attention_multiplier": 0.1, "embedding_multiplier": 3, "logits_scaling": 2.0}
    | {"residual_multiplier": 0.5},
    "qwen2": {"rope_parameters": _YARN | {"original_max_position_embeddings": 64}},
    "qwen3": {},
    "mixtral": {},
    "qwen3_moe": {"norm_topk_prob": True},
}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e3, "partial_rotary_factor": 0.75}
_LONGROPE |= {"short_factor": [1.0, 1.2, 1.4, 1.6, 1.8, 2.0], "long_factor": [4.0] * 6}
_GLOBAL = {"full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0}}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
_GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA |= {"rope_parameters": _GLOBAL | {"sliding_attention": {"rope_theta": 1e2}}}
# Their tensors are not simply the weights, so only llama.cpp can tell that they are right.
REARRANGED = {
    "gemma3_text": _GEMMA,
    "gemma3": {},
    "phi3": {},
    "phi3 mini": {"rope_parameters": _LONGROPE, "tie_word_embeddings": True}
    | {"original_max_position_embeddings": 512, "max_position_embeddings": 4096},
    "smollm3": {"num_hidden_layers": 4},
    "granite_dense": {},
    "qwen3_5_text": {},
    "qwen3_5": {},
}
LLAMA = transformers.LlamaConfig()


def saved(folder, family):
    own, family = (MODELS | REARRANGED)[family], family.split()[0]
    if family in families.ALL:
        return families.save(folder, family, **own)
    families.varied(tiny.model(family, **own)).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def written(tmp_path, checkpoint, codes):
    settled = tokenization.load_tokenizer(checkpoint), generation_config.read(checkpoint)
    target = tmp_path / "model.gguf"
    header = writer.Header("a-Phi3", *settled)
    writer.write_file(target, loading.load_mapped(checkpoint), codes, header)
    return target


@pytest.mark.parametrize("family", MODELS)
def test_gguf_holds_every_weights_levels(tmp_path, family):
    checkpoint = saved(tmp_path / "model", family)
    codes, model = mixed(checkpoint), loading.load_mapped(checkpoint)
    reader = gguf.GGUFReader(written(tmp_path, checkpoint, codes))
    found = {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in reader.tensors}
    kind = reader.fields["general.architecture"].contents()
    names = gguf.get_tensor_name_map({v: k for k, v in gguf.MODEL_ARCH_NAMES.items()}[kind], 2)
    assert {t.tensor_type.name for t in reader.tensors} == {"Q4_0", "Q4_1", "Q8_0", "F32"}
    for name, weight in model.named_parameters():
        expert = re.search(r"experts(\.\d+)", name)
        key = name.replace(expert[0], "experts") if expert else name
        stored = found[names.get_name(key, (".weight", ".bias"))]
        stored = stored[int(expert[1][1:])] if expert else stored
        if re.search("[qk]_proj", name) and not kind.startswith("qwen"):
            pairs = stored.unflatten(0, (-1, model.model.layers[0].self_attn.head_dim // 2, 2))
            stored = torch.cat([pairs[:, :, 0], pairs[:, :, 1]], 1).flatten(0, 1)
        if one := codes.tensors.get(name):
            steps = one.scales.float().abs().repeat_interleave(one.scheme.group_size, -1)
            allowed = 0 if one.scheme.symmetric else 0.008 * steps
            assert ((stored - one.dequantize()).abs() <= allowed).all(), name
        else:
            assert torch.equal(stored, codes.weights.get(name, weight).float()), name


@needs_llama_cpp
@pytest.mark.parametrize("family", MODELS | REARRANGED)
def test_llama_cpp_computes_the_same_logits(tmp_path, family):
    checkpoint = saved(tmp_path / "model", family)
    for codes, allowed in [(QuantizedModel(), 0.03), (mixed(checkpoint), 0.08)]:
        tokens, found = llama_cpp.tokens_and_logits(written(tmp_path, checkpoint, codes), TEXT)
        assert tokens == tokenization.load_tokenizer(checkpoint).encode(TEXT)
        # It rounds activations, and that can send a token to another expert.
        errors = map(forward.relative_error, found, logits(checkpoint, codes, tokens))
        assert torch.tensor(list(errors)).quantile(0.8) < allowed


def test_gguf_has_the_tokenizer_the_template_and_every_stop(tmp_path, checkpoint):
    settings = {"eos_token_id": [7, 1, 8, 9], "do_sample": True, "temperature": 0.5}
    own = tiny.with_generation_config(checkpoint, tmp_path / "own", **settings)
    reader = gguf.GGUFReader(written(tmp_path, own, mixed(own)))
    fields = {key.split(".")[-1]: one.contents() for key, one in reader.fields.items()}
    tokenizer = tiny.tokenizer()
    assert fields["tokens"][: len(tokenizer)] == tokenizer.convert_ids_to_tokens(
        range(len(tokenizer))
    )
    assert len(fields["tokens"]) == tiny.VOCABULARY and fields["token_type"][:3] == [3, 3, 1]
    assert (fields["pre"], fields["chat_template"], fields["temp"]) == ("gpt-2", tiny.TEMPLATE, 0.5)
    assert [fields[f"{role}_token_id"] for role in ("eos", "eot", "eom", "fim_pad")] == [1, 7, 8, 9]


def with_splitter(name, skips):
    tokenizer = tiny.tokenizer()
    backend = tokenizer.backend_tokenizer
    backend.pre_tokenizer = vocabulary._splitters()[name, skips]
    backend.model.ignore_merges = skips
    return tokenizer


def of_sentencepiece(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        input=str(tiny.ROOT / "data/train_prompts.txt"),
        model_writer=model,
        model_type="bpe",
        vocab_size=tiny.VOCABULARY - 8,
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    folder.mkdir()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)


@pytest.mark.parametrize("rules", [*vocabulary._splitters(), None], ids=str)
def test_each_kind_of_tokenizer_is_told_apart_and_llama_cpp_agrees(tmp_path, rules):
    tokenizer = with_splitter(*rules) if rules else of_sentencepiece(tmp_path / "pieces")
    assert vocabulary.rules(tokenizer, LLAMA)[:2] == (
        ("gpt2", rules[0]) if rules else ("llama", "default")
    )
    if llama_cpp.is_installed():
        tiny.model().save_pretrained(tmp_path / "model")
        tokenizer.save_pretrained(tmp_path / "model")
        file = written(tmp_path, tmp_path / "model", QuantizedModel())
        text = f"{TEXT}\n\n  WHAT's the 2024 rate,  then?\tthe theThe é 日本"
        assert llama_cpp.tokens_and_logits(file, text)[0] == tokenizer.encode(text)
