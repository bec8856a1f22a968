"""Loads the tokenizer that a checkpoint's files describe.

Transformers picks a class by the model's type, and some classes build their own rules in place of
those in the files. So each is held against the library that wrote the file.
"""

from pathlib import Path

import tokenizers
import transformers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from stages.core.base import pins
from stages.core.base.errors import UserError, UserText, first_line, needs_remote_code

_PLAIN = "Why is it so? The 12345 of them"
_VARIED = f"{_PLAIN} DON'T (x_1+=0.50);\n\n\t  e\u0301tait  \ufb01n… 日本語 camelCase://a.b\r\n  "
_SAVE: UserText = "Save it beside the model with `tokenizer.save_pretrained`."


def load(folder: Path) -> PreTrainedTokenizerBase:
    """Returns the checkpoint's tokenizer, or refuses a folder that has none."""
    try:
        found = AutoTokenizer.from_pretrained(folder, trust_remote_code=pins.may_run_code())
    except (OSError, ValueError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise needs_remote_code("tokenizer") from error
        raise UserError(f"no tokenizer in {folder} ({first_line(error)}). {_SAVE}") from error
    # Given no files, Transformers builds a tokenizer that knows only its special tokens.
    if len(found) <= len(found.all_special_ids):
        raise UserError(f"no tokenizer in {folder}. {_SAVE}")
    if not type(found).__module__.startswith("transformers."):  # The model's own code decides.
        return found
    if (folder / "tokenizer.json").exists():
        return _as_its_json(folder, found)
    return _as_sentencepiece(folder, found) if (folder / "tokenizer.model").exists() else found


def _as_its_json(folder: Path, found: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    if type(found) is PreTrainedTokenizerFast:
        return found
    own = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    own.no_truncation()
    own.no_padding()
    if own.encode(_VARIED, add_special_tokens=False).ids == found.encode(
        _VARIED, add_special_tokens=False
    ):
        return found
    return PreTrainedTokenizerFast.from_pretrained(folder, **found.special_tokens_map)


def _as_sentencepiece(folder: Path, found: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    import sentencepiece

    try:
        own = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    except (OSError, RuntimeError):  # The name also serves tiktoken's files.
        return found
    expected = own.encode(_PLAIN, out_type=str)
    if found.tokenize(_PLAIN) == expected:
        return found
    for kind in (transformers.LlamaTokenizer, transformers.GemmaTokenizer):
        if (other := kind.from_pretrained(folder)).tokenize(_PLAIN) == expected:
            return other
    raise UserError(
        f"Transformers reads the tokenizer.model in {folder} otherwise than SentencePiece does. "
        "Put the model's tokenizer.json beside it."
    )
