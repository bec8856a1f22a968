"""Tiny random models with a real tokenizer, and a project folder to run stages in."""

import json
import runpy
import shutil
import sys
import tempfile
from dataclasses import dataclass
from hashlib import md5
from pathlib import Path
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers
import yaml

from stages.core.data import examples

ROOT = Path(__file__).resolve().parents[1]
_STAGES = yaml.safe_load((ROOT / "dvc.yaml").read_text())["stages"]
FOREACH = {name for name, stage in _STAGES.items() if "foreach" in stage}
VOCABULARY = 384
_TRACES = tempfile.TemporaryDirectory()
TEMPLATE = (
    "{% for message in messages %}<s>{{ message['role'] }}\n{{ message['content'] }}</s>\n"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
COMMON = {
    "vocab_size": VOCABULARY,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
    "initializer_range": 0.1,
}
_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
ARCHITECTURES = {
    "llama": _DECODER | {"tie_word_embeddings": True},
    "qwen2": _DECODER,
    "qwen3": _DECODER | {"head_dim": 32},
    "mistral": _DECODER | {"sliding_window": 16},
    "phi3": _DECODER,
    # Caps this low bend the logits and attention scores of a random model.
    "gemma2": _DECODER
    | {"head_dim": 16, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0}
    | {"query_pre_attn_scalar": 16, "sliding_window": 16},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256},
}


def model(architecture="llama", **overrides):
    torch.manual_seed(0)
    settings = COMMON | ARCHITECTURES.get(architecture, _DECODER) | overrides
    config = transformers.AutoConfig.for_model(architecture, **settings)
    attention = "eager" if architecture == "gemma2" else None
    made = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return made.eval().requires_grad_(False)


def tokenizer(template=TEMPLATE):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - 8,  # Some architectures' tokenizer classes add tokens.
        special_tokens=["<s>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train([str(ROOT / "data/train_prompts.txt")], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def save(folder, architecture="llama", **overrides):
    model(architecture, **overrides).save_pretrained(folder)
    tokenizer(None if architecture == "gpt2" else TEMPLATE).save_pretrained(folder)
    return folder


def save_encoder(folder):
    """sentence-transformers opens a bare encoder with mean pooling."""
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    transformers.BertModel(config).save_pretrained(folder)
    padded = tokenizer(None)
    padded.pad_token = "</s>"
    padded.save_pretrained(folder)
    return folder


def random_examples(lengths, seed=0, unscored=0):
    generator = np.random.default_rng(seed)
    return examples.join(
        examples.Example(
            generator.integers(2, VOCABULARY - 8, length, np.int32), np.arange(length) >= unscored
        )
        for length in lengths
    )


def conversations(count):
    """Of one or two exchanges, and of many lengths."""
    lines = (ROOT / "data/train_prompts.txt").read_text(encoding="utf-8").splitlines()
    turns = [
        {"role": ("user", "assistant")[i % 2], "content": line} for i, line in enumerate(lines)
    ]
    return [turns[4 * i : 4 * i + 2 + 2 * (i % 2)] for i in range(count)]


def write_jsonl(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


SMALL_RUN = {
    "lr": 2e-3,
    "runtime.device": "cpu",
    "data.source": "data/train_prompts.txt",
    "data.samples": 24,
    "data.seqlen": 48,
    "data.validation_samples": 4,
    "data.test_samples": 4,
    "data.prose_share": 0.0,
    "data.mix": 0,
    "evaluate.kv_cache_precision": "f16",
    "evaluate.dynamic_quantization_group_size": 0,
    "compress.group_size": 32,
    "compress.init": "rtn",
    "compress.lora_rank": 8,
    "compress.calibration_samples": 4,
    "finetune.epochs": 2,
    "finetune.skip_calibrated": False,
    "finetune.scale_lr": 1e-3,
    "finetune.batch_size": 8,
    "selection.samples": 3,
    "selection.max_new_tokens": 6,
    "wwb.samples": 4,
    "wwb.max_new_tokens": 6,
    "speed.enabled": False,
}


@dataclass(frozen=True)
class Project:
    folder: Path

    def set(self, values):
        """Change parameters by their dotted names."""
        file = self.folder / "params.yaml"
        params = yaml.safe_load(file.read_text())
        for key, value in values.items():
            section, _, name = key.rpartition(".")
            (params[section] if section else params)[name] = value
        file.write_text(yaml.safe_dump(params))

    def run(self, *stages):
        """Run stages in this process: `compress` for each format, or `compress@gguf` for one."""
        for stage in stages:
            name, _, entry = stage.partition("@")
            entries = [entry] if entry else self.formats() if name in FOREACH else [None]
            for entry in entries:
                is_trace = (name, entry) == ("prepare", "openvino")
                self._trace() if is_trace else self.run_anew(name, entry)

    def formats(self):
        return yaml.safe_load(self.read("params.yaml"))["export"]["formats"]

    def run_anew(self, stage, entry=None):
        with mock.patch.object(sys, "argv", [stage, *filter(None, [entry])]):
            runpy.run_module(f"stages.{stage}", run_name="__main__")

    def _trace(self):
        """A trace takes seconds, and most tests need the same one."""
        inputs = [Path("out/pins/model.json"), Path("out/preflight/manifest.json")]
        key = repr([file.exists() and file.read_bytes() for file in inputs])
        kept, traced = Path(_TRACES.name, md5(key.encode()).hexdigest()), "out/prepared/openvino"
        if kept.exists():
            shutil.rmtree(traced, ignore_errors=True)
            shutil.copytree(kept, traced)
        else:
            self.run_anew("prepare", "openvino")
            shutil.copytree(traced, kept)

    def read(self, name):
        return (self.folder / name).read_bytes()


def with_generation_config(checkpoint, folder, **settings):
    shutil.copytree(checkpoint, folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 1} | settings))
    return folder
