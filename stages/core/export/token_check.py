"""Holds an export's tokenizer against the pipeline's, on the user's own text."""

from collections.abc import Iterable
from os.path import commonprefix
from pathlib import Path

import openvino_genai
from transformers import PreTrainedTokenizerBase

from stages.core.data import tokenization
from stages.core.errors import UserError


def require_same(
    folder: Path, tokenizer: PreTrainedTokenizerBase, texts: Iterable[str], allowed: float
) -> None:
    """Refuses the export in `folder` unless its tokenizer splits `texts` as `tokenizer` does.

    The share `allowed` may differ.
    """
    converted, texts = openvino_genai.Tokenizer(folder), [one for one in texts if one]
    differing = []
    for text in texts:
        found = converted.encode(text, add_special_tokens=False).input_ids.data[0].tolist()
        if found != (expected := tokenization.encode_text(tokenizer, text)):
            same = len(commonprefix([found, expected]))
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
