"""Holds an export's tokenizer against the pipeline's, from text to tokens and back."""

from collections.abc import Iterable
from os.path import commonprefix
from pathlib import Path
from typing import Any

import openvino_genai
from transformers import PreTrainedTokenizerBase

from stages.core.data import tokenization, tokenizer_files
from stages.core.errors import UserError


def require_same_text(
    converted: Any, tokenizer: PreTrainedTokenizerBase, texts: Iterable[str] | None = None
) -> None:
    """Refuses a tokenizer of GenAI's that writes other text for the same tokens."""
    if fault := tokenizer_files.misspelt(tokenizer, converted.decode, texts):
        raise UserError(
            f"OpenVINO GenAI would write {fault}, since openvino-tokenizers does not follow the "
            "`decoder` in the model's tokenizer.json. In a copy of the model, make that a "
            "ByteLevel, or a Sequence of Replace, ByteFallback, Fuse and Strip."
        )


def require_same(
    folder: Path, tokenizer: PreTrainedTokenizerBase, texts: Iterable[str], allowed: float
) -> None:
    """Refuses the export in `folder` unless its tokenizer splits `texts` as `tokenizer` does.

    The share `allowed` may differ. All of them must come back from their tokens.
    """
    converted, texts = openvino_genai.Tokenizer(folder), [text for text in texts if text]
    require_same_text(converted, tokenizer, texts)
    differing = []
    for text in texts:
        tokens = converted.encode(text, add_special_tokens=False).input_ids.data[0].tolist()
        if tokens != (expected := tokenization.encode_text(tokenizer, text)):
            same = len(commonprefix([tokens, expected]))
            differing.append(tokenizer.decode(expected[max(0, same - 3) : same + 3]))
    if len(differing) > allowed * len(texts):
        raise UserError(
            f"the exported tokenizer splits {len(differing)} of {len(texts)} texts otherwise than "
            f"Transformers does, such as {differing[0]!r}, so GenAI would feed the model other "
            "tokens. To accept that, raise export.max_token_mismatch, and tokenize with "
            "Transformers when you deploy."
        )
    if differing:
        print(
            f"warning: GenAI tokenizes {len(differing)} texts otherwise, such as {differing[0]!r}"
        )
