"""Loads the tokenizer that a checkpoint's files describe.

Transformers picks a class by the model's type, and some classes build their own rules in place of
those in the files. So each is held against the library that wrote the file, in both directions.
"""

import json
from collections.abc import Callable, Iterable
from os.path import commonprefix
from pathlib import Path

import tokenizers
import transformers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from stages.core.errors import UserError, first_line, needs_remote_code
from stages.core.pipeline import pins

_PLAIN = "Why is it so? The 12345 of them"
_VARIED = f"{_PLAIN} DON'T (x_1+=0.50);\n\n\t  e\u0301tait  \ufb01n… 日本語 camelCase://a.b\r\n  "
# A rule that splits off digits or signs shows where it parts them from a run of white space.
_SPACED = "".join(f"a{gap}{start}" for gap in ("\n\n", "   ", "\n    ") for start in "1.-(語")
CODE = "\ndef f(x):\n    if x , y:\n        return 'a' .b\n\t\tpass  # it 's\n"
_SAVE = "Save it beside the model with `tokenizer.save_pretrained`."
_AS_ITS_JSON = (
    "In a copy of the model, set `tokenizer_class` in tokenizer_config.json to "
    "PreTrainedTokenizerFast."
)


def load(folder: Path) -> PreTrainedTokenizerBase:
    """Returns the checkpoint's tokenizer, or refuses a folder that has none."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=pins.may_run_code())
    except (OSError, ValueError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise needs_remote_code("tokenizer") from error
        raise UserError(f"no tokenizer in {folder} ({first_line(error)}). {_SAVE}") from error
    # Given no files, Transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"no tokenizer in {folder}. {_SAVE}")
    if _first_differing(folder, tokenizer, [_VARIED, _SPACED]):
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, **tokenizer.special_tokens_map)
    files = {file.name for file in folder.iterdir()}
    if _is_built_in(tokenizer) and files & {"tokenizer.json", "tokenizer.model"} == {
        "tokenizer.model"
    }:
        tokenizer = _as_sentencepiece(folder, tokenizer)
    if (
        not tokenizer.chat_template and "chat_template.json" in files
    ):  # that of a multimodal processor
        tokenizer.chat_template = json.loads((folder / "chat_template.json").read_bytes())[
            "chat_template"
        ]
    return tokenizer


def require_as_its_json(
    folder: Path, tokenizer: PreTrainedTokenizerBase, texts: Iterable[str]
) -> None:
    """Refuses a tokenizer that splits any of `texts` otherwise than the checkpoint's file does."""
    if (text := _first_differing(folder, tokenizer, texts)) is not None:
        raise UserError(
            f"Transformers' {type(tokenizer).__name__} splits {text[:60]!r} otherwise than the "
            f"model's tokenizer.json does. {_AS_ITS_JSON}"
        )


def misspelt(
    tokenizer: PreTrainedTokenizerBase,
    decode: Callable[[list[int]], str],
    texts: Iterable[str] | None = None,
) -> str | None:
    """Returns the first place where a runtime's `decode` gets the tokens of a text wrong, if any.

    It may give Transformers' text or the text itself, without special tokens. Runtimes differ on
    the space that opens an answer. The usual `texts` hold code, and every token that was added.
    """
    if texts is None:
        added = (t.content for t in tokenizer.added_tokens_decoder.values() if not t.special)
        texts = [_VARIED, CODE, *(f"a{token}b" for token in added)]
    for text in texts:
        tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        written = decode(tokens).lstrip(" ")
        expected = tokenizer.decode(tokens, skip_special_tokens=True).lstrip(" ")
        if written not in (expected, text.lstrip(" ")):
            start = max(0, len(commonprefix([written, expected])) - 10)
            return f"{written[start : start + 30]!r} for {expected[start : start + 30]!r}"
    return None


def require_same_text(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuses an export from whose files Transformers and vLLM would write other text."""
    saved = AutoTokenizer.from_pretrained(folder, trust_remote_code=pins.may_run_code())
    if fault := misspelt(tokenizer, lambda tokens: saved.decode(tokens, skip_special_tokens=True)):
        raise UserError(
            f"Transformers opens {folder} with a {type(saved).__name__}, which would write "
            f"{fault}. {_AS_ITS_JSON}"
        )


def _first_differing(
    folder: Path, tokenizer: PreTrainedTokenizerBase, texts: Iterable[str]
) -> str | None:
    rebuilt = type(tokenizer) is not PreTrainedTokenizerFast and _is_built_in(tokenizer)
    if not (rebuilt and (folder / "tokenizer.json").exists()):
        return None
    from_json = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    from_json.no_truncation()
    from_json.no_padding()
    from_json.add_special_tokens(
        [t for t in tokenizer.get_added_vocab() if from_json.token_to_id(t) is None]
    )
    options = {"add_special_tokens": False}
    for text in texts:
        tokens = tokenizer.encode(text, **options)
        if from_json.encode(text, **options).ids != tokens:
            return text
        written = tokenizer.decode(tokens, clean_up_tokenization_spaces=False).lstrip(" ")
        if written not in (text.lstrip(" "), from_json.decode(tokens, False).lstrip(" ")):
            return text
    return None


def _is_built_in(tokenizer: PreTrainedTokenizerBase) -> bool:
    """The model's own code, if it has any, decides for itself."""
    return type(tokenizer).__module__.startswith("transformers.")


def _as_sentencepiece(folder: Path, tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    import sentencepiece

    try:
        processor = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    except (OSError, RuntimeError):  # The name also serves tiktoken's files.
        return tokenizer
    expected = processor.encode(_PLAIN, out_type=str)
    if tokenizer.tokenize(_PLAIN) == expected:
        return tokenizer
    for kind in (transformers.LlamaTokenizer, transformers.GemmaTokenizer):
        if (other := kind.from_pretrained(folder)).tokenize(_PLAIN) == expected:
            return other
    raise UserError(
        f"Transformers reads the tokenizer.model in {folder} otherwise than SentencePiece does. "
        "Put the model's tokenizer.json beside it."
    )
