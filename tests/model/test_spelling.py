"""A Hugging Face folder keeps the original's spelling, so that Transformers 4 reads it too."""

import json
from pathlib import Path

import peft
import pytest
import tiny
import transformers
from runs import BEFORE

from stages.core.data import tokenizer_files
from stages.core.model import huggingface

ROPE = {
    "rope_theta": 5e5,
    "rope_scaling": {"type": "linear", "factor": 2.0},
    "torch_dtype": "float32",
}


def read(file):
    return json.loads(Path(file).read_text())


def respell(file, dropped=(), **added):
    kept = {key: value for key, value in read(file).items() if key not in dropped}
    Path(file).write_text(json.dumps(kept | added))
    return kept | added


def test_every_folder_is_spelt_as_the_original(project):
    pytest.importorskip("compressed_tensors")
    tiny.save(Path("base"))
    config = respell("base/config.json", ["rope_parameters", "dtype"], **ROPE)
    respell("base/tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    lora = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    peft.get_peft_model(base, lora).save_pretrained("adapter", save_embedding_layers=False)
    project.set({"model": "adapter", "finetune.objective": "sft", "finetune.epochs": 1})
    project.set({"export.formats": ["compressed-tensors"], "chat.system": "Be brief."})
    project.run("resolve", "merge", *BEFORE[1:], "finetune", "export")
    tokenizer = tokenizer_files.load(Path("out/exports/compressed-tensors"))
    huggingface.save_float(Path("out/float_model"), Path("out/merged"), {}, tokenizer, {})

    for name in ("merged", "float_model", "exports/compressed-tensors"):
        written = read(f"out/{name}/config.json")
        written.pop("quantization_config", None)
        assert written == config | {"tie_word_embeddings": False}
    for name in ("merged", "float_model", "exports/compressed-tensors", "adapter"):
        assert read("base/tokenizer_config.json").items() <= (
            read(f"out/{name}/tokenizer_config.json").items()
        )
        template = transformers.AutoTokenizer.from_pretrained(f"out/{name}").chat_template
        assert ("Be brief." in template) == (name != "merged")


@pytest.mark.parametrize("kind", ["TokenizersBackend", "LlamaTokenizerFast", "GPT2Tokenizer"])
def test_a_tokenizer_keeps_its_rules_and_takes_the_template_that_it_is_given(tmp_path, kind):
    source, folder = tiny.save(tmp_path / "source"), tmp_path / "written"
    (source / "chat_template.jinja").unlink()
    settings = {"tokenizer_class": kind, "chat_template": "old", "extra_special_tokens": ["<s>"]}
    respell(source / "tokenizer_config.json", **settings)
    tokenizer = tokenizer_files.load(source)
    tokenizer.chat_template = "new"
    huggingface.save_float(folder, source, {}, tokenizer, {})

    config = read(folder / "tokenizer_config.json")
    assert config["tokenizer_class"] == (kind if "GPT2" in kind else "PreTrainedTokenizerFast")
    assert config["additional_special_tokens"] == ["<s>"] and "extra_special_tokens" not in config
    loaded, text = transformers.AutoTokenizer.from_pretrained(folder), "Why  is it so?</s>"
    assert loaded.chat_template == "new" and loaded.eos_token == "</s>"
    assert loaded.encode(text) == tokenizer.encode(text)
