"""Random models of real shapes, which need no network."""

import json
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from benchmarks import peaks
from stages.core.model import loading

_LLAMA = {"model_type": "llama", "vocab_size": 128_256, "max_position_embeddings": 131_072}
_LLAMA |= {"num_key_value_heads": 8, "rope_theta": 500_000, "rms_norm_eps": 1e-5}
SHAPES: dict[str, dict[str, Any]] = {
    "Llama-3.1-8B": _LLAMA
    | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14_336}
    | {"num_attention_heads": 32},
    "Qwen3-30B-A3B": {"model_type": "qwen3_moe", "vocab_size": 151_936, "rope_theta": 1_000_000}
    | {"num_hidden_layers": 48, "hidden_size": 2048, "max_position_embeddings": 40_960}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"norm_topk_prob": True},
    "Llama-3.1-70B": _LLAMA
    | {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28_672}
    | {"num_attention_heads": 64},
    "tiny": _LLAMA
    | {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 9000}
    | {"num_attention_heads": 2, "num_key_value_heads": 1},
}
_TEXTS = [peaks.ROOT / "data/train_prompts.txt", peaks.ROOT / "stages/core/texts/calibration.jsonl"]
_MOST_LEARNED = 8000  # tokens. These texts then have about as many as a real tokenizer gives them.
_TEMPLATE = (
    "{% for message in messages %}<s>{{ message['role'] }}\n{{ message['content'] }}</s>\n"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def llama(width: int, blocks: int, vocabulary: int, **more: Any) -> transformers.PreTrainedModel:
    """Returns a Llama in bf16. `more` are other settings of its config."""
    torch.manual_seed(0)
    shape = {"intermediate_size": 4 * width, "num_attention_heads": width // 64}
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        num_hidden_layers=blocks,
        **shape | {"tie_word_embeddings": True} | more,
    )
    return transformers.LlamaForCausalLM(config).bfloat16()


def config_of(shape: str, blocks: int | None = None) -> transformers.PreTrainedConfig:
    """Returns the config of one of `SHAPES`, perhaps with fewer blocks."""
    settings = SHAPES[shape] | ({"num_hidden_layers": blocks} if blocks else {})
    return transformers.AutoConfig.for_model(
        **settings, bos_token_id=0, eos_token_id=1, tie_word_embeddings=False, dtype="bfloat16"
    )


def save(folder: Path, config: transformers.PreTrainedConfig) -> None:
    """Writes a chat model with a shard for each block. The whole model is never in memory."""
    skeleton = loading.skeleton(config)
    config.architectures = [type(skeleton).__name__]
    config.save_pretrained(folder)
    transformers.GenerationConfig(bos_token_id=0, eos_token_id=1).save_pretrained(folder)
    chat_tokenizer(config.vocab_size).save_pretrained(folder)
    shards: dict[str, dict[str, torch.Size]] = {}
    for name, weight in skeleton.state_dict().items():
        block = name.split(".")[2] if ".layers." in name else "ends"
        shards.setdefault(f"model-{block}.safetensors", {}).update(
            _as_published(name, weight.shape)
        )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(0)

    def drawn(size: torch.Size) -> torch.Tensor:
        weight = torch.ones(size, dtype=torch.bfloat16, device=device)
        return (weight if len(size) == 1 else weight.normal_(0, 0.02, generator=generator)).cpu()

    for file, sizes in shards.items():
        weights = {name: drawn(size) for name, size in sizes.items()}
        save_file(weights, folder / file, {"format": "pt"})
    index = {
        "metadata": {"total_size": 2 * skeleton.num_parameters()},
        "weight_map": {name: file for file, sizes in shards.items() for name in sizes},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index), "utf-8")


def _as_published(name: str, size: torch.Size) -> Iterator[tuple[str, torch.Size]]:
    """Transformers stacks the experts, and checkpoints hold each by itself."""
    if len(size) < 3:
        yield name, size
        return
    experts, _, stacked = name.rpartition(".")
    layers = ["gate_proj", "up_proj"] if stacked == "gate_up_proj" else [stacked]
    for expert, layer in product(range(size[0]), layers):
        yield f"{experts}.{expert}.{layer}.weight", torch.Size([size[1] // len(layers), size[2]])


def chat_tokenizer(vocabulary: int) -> transformers.PreTrainedTokenizerFast:
    """Returns a byte-level BPE of that size: learned tokens first, and then made-up words."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=min(vocabulary, _MOST_LEARNED),
        special_tokens=["<s>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train(list(map(str, _TEXTS)), trainer)
    learned = json.loads(backend.to_str())["model"]
    numbers, merges = learned["vocab"], list(map(tuple, learned["merges"]))
    starts = [token for token in numbers if token[0] == "Ġ" and token[1:].isalpha()]
    endings = [token for token in numbers if token.isascii() and token.isalpha()]
    for ending, start in product(endings, starts):
        if len(numbers) < vocabulary and start + ending not in numbers:
            numbers[start + ending] = len(numbers)
            merges.append((start, ending))
    backend.model = tokenizers.models.BPE(numbers, merges)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=_TEMPLATE
    )


def save_encoder(folder: Path) -> None:
    """Writes a tiny BERT, which sentence-transformers opens with mean pooling."""
    torch.manual_seed(0)
    tokenizer = chat_tokenizer(512)
    tokenizer.pad_token = "</s>"
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **shape)
    transformers.BertModel(config).save_pretrained(folder)


def save_byte_tokenizer(folder: Path) -> None:
    """Writes a tokenizer that has one token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
