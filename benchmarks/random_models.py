"""Random models of real shapes, which need no network."""

from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers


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


def save_byte_tokenizer(folder: Path) -> None:
    """Writes a tokenizer that has one token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
