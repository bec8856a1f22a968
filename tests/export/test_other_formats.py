"""GGUF and compressed-tensors hold the codes. If llama.cpp is there, it runs the files too."""

import io
import json
import re
from pathlib import Path

import families
import gguf
import pytest
import sentencepiece
import tiny
import torch
import transformers

from benchmarks import llama_cpp
from stages.core import params
from stages.core.data import tokenization
from stages.core.export import compressed_tensors_files, gguf_file, gguf_vocabulary
from stages.core.model import forward, loading, streaming
from stages.core.quant import grid, schemes
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.settings import Compress
from stages.core.quant.tensor import Scheme
from stages.core.runner import keys

needs_llama_cpp = pytest.mark.skipif(not llama_cpp.is_installed(), reason="no llama.cpp")
TEXT = "Why is the sky blue? Tell me, in 12 words or less, what makes it so, and don't stop early."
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


def saved(folder, family):
    if family in families.TEXT:
        return families.save(folder, family, **MODELS[family])
    families.varied(tiny.model(family, **MODELS.get(family, {}))).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def mixed(checkpoint):
    """Every kind of scheme, and a norm that differs from the checkpoint's."""
    model = loading.load_mapped(checkpoint)
    chosen = schemes.assign(model, Compress(group_size=32, keep_8bit=["*.1.self_attn.o_proj"]))
    for name, weight in model.named_parameters():
        if "down_proj" in name:
            chosen[name] = Scheme(4, weight.shape[1], symmetric=True)
        elif re.search(r"\.0\..*[qkv]_proj\.weight", name):
            chosen[name] = Scheme(4, 64, symmetric=False)
    tensors = {n: grid.round_to_nearest(model.get_parameter(n), s) for n, s in chosen.items()}
    return QuantizedModel(tensors, {"model.norm.weight": 1.5 * model.model.norm.weight.float()})


@torch.no_grad()
def logits(checkpoint, codes, tokens):
    model = streaming.stream(loading.load_mapped(checkpoint), codes.replacements())
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


def written(tmp_path, checkpoint, codes):
    gguf_file.write(tmp_path / "gguf", checkpoint, codes, checkpoint, "tiny")
    return tmp_path / "gguf/model.gguf"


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
@pytest.mark.parametrize("family", MODELS)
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
    backend.pre_tokenizer = gguf_vocabulary._splitters()[name, skips]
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


@pytest.mark.parametrize("rules", [*gguf_vocabulary._splitters(), None], ids=str)
def test_each_kind_of_tokenizer_is_told_apart_and_llama_cpp_agrees(tmp_path, rules):
    tokenizer = with_splitter(*rules) if rules else of_sentencepiece(tmp_path / "pieces")
    assert gguf_vocabulary.rules(tokenizer)[:2] == (
        ("gpt2", rules[0]) if rules else ("llama", "default")
    )
    if llama_cpp.is_installed():
        tiny.model().save_pretrained(tmp_path / "model")
        tokenizer.save_pretrained(tmp_path / "model")
        file = written(tmp_path, tmp_path / "model", QuantizedModel())
        text = f"{TEXT}\n\n  WHAT's the 2024 rate,  then?\tthe theThe é 日本"
        assert llama_cpp.tokens_and_logits(file, text)[0] == tokenizer.encode(text)


@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3", "gemma2"])
def test_transformers_loads_the_codes_from_compressed_tensors(tmp_path, family):
    checkpoint = saved(tmp_path / "model", family)
    codes = mixed(checkpoint)
    compressed_tensors_files.write(tmp_path / "out", checkpoint, codes, checkpoint)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode(TEXT)
    found = model(torch.tensor([tokens])).logits[0].detach()
    assert forward.relative_error(found, logits(checkpoint, codes, tokens)) < 2e-3
    for name, one in codes.tensors.items():
        levels = one.dequantize() if "layers" in name else one.dequantize().half().float()
        assert torch.equal(model.get_parameter(name), levels), name


def test_one_scheme_is_one_group(tmp_path, checkpoint):
    model = loading.load_mapped(checkpoint)
    chosen = schemes.assign(model, Compress(group_size=32)).items()
    codes = {n: grid.round_to_nearest(model.get_parameter(n), s) for n, s in chosen}
    compressed_tensors_files.write(tmp_path, checkpoint, QuantizedModel(codes), checkpoint)
    found = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert [one["targets"] for one in found["config_groups"].values()] == [["Linear"]]
    assert (found["ignore"], found["quant_method"]) == (["lm_head"], "compressed-tensors")


@pytest.mark.parametrize(
    ("family", "values", "said"),
    [
        ("gemma2", {"export.formats": "gguf"}, "this one is gemma2"),
        ("qwen3_moe", {"export.formats": "gguf"}, "shares do not add up"),
        ("llama", {"export.formats": "gguf", "compress.group_size": 16}, "group_size to 32, 64"),
        ("llama", {"export.formats": "gguf", "compress.init": "awq"}, "compress.init to gptq"),
        ("gpt2", {"export.formats": "compressed-tensors"}, "has transposed layers"),
        ("qwen3_moe", {"export.formats": "compressed-tensors"}, "has experts"),
        ("llama", {"export.formats": "compressed-tensors", "compress.mode": "none"}, "float_model"),
        ("llama", {"export.formats": "onnx"}, "'gguf' or 'compressed-tensors'"),
        ("llama", {"export.device": "npu"}, "mode to int4_sym and compress.group_size to -1"),
    ],
)
def test_what_a_format_or_device_cannot_hold_is_refused_early(
    project, tmp_path, family, values, said
):
    save = families.save if family in families.TEXT else tiny.save
    project.set({"model": str(save(tmp_path / "model", families.or_skip(family)))} | values)
    with pytest.raises(SystemExit, match=said):
        project.run("resolve", "preflight")


def test_a_format_or_a_device_is_in_the_key_of_no_costly_stage(project):
    def every_key():
        project.run("resolve")
        files = Path("out/keys").iterdir()
        return {file.stem: file.read_bytes() for file in files}

    before = every_key()
    project.set({"export.formats": ["gguf"], "export.device": "gpu"})
    after = every_key()
    changed = {name for name in before if before[name] != after[name]}
    assert changed == {"preflight", "export_gguf", "export"}
    assert "gguf" in keys.of("export_gguf", params.load())["libraries"]
