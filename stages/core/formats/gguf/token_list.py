"""Spells each token so that llama.cpp finds it in a text, and writes it back, as Transformers does.

`kind` is llama.cpp's name for the tokenizer: "gpt2" for bytes, and "llama" for SentencePiece.
"""

import json
import re
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer, decoders
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from stages.core.data import tokenizer_files
from stages.core.errors import UserError
from stages.core.formats.gguf import families

SPACE = "\u2581"
# llama-server finds Gemma 4's thoughts and calls by these, so it must print them.
_SHOWN = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>')
Entry = tuple[str, TokenType]


def describe(
    writer: Any, tokenizer: PreTrainedTokenizerBase, kind: str, config: PreTrainedConfig
) -> None:
    """Adds the tokens and their merges, with unused tokens up to the size of the embedding."""
    merges, entries, size = _merges(tokenizer), _entries(tokenizer, kind), config.vocab_size
    listed = [entries.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(size)]
    writer.add_token_list([text for text, _ in listed])
    writer.add_token_types([int(token_type) for _, token_type in listed])
    if kind == "gpt2" or config.model_type == "gemma4_text":  # Ollama goes by its merges.
        writer.add_token_merges([" ".join(pair) for pair in merges])
    if kind == "llama":  # SentencePiece first makes the piece with the highest score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(text, len(merges))) for text, _ in listed])


def require_same_text(tokenizer: PreTrainedTokenizerBase, kind: str) -> None:
    """Refuses a tokenizer whose tokens llama.cpp would write as other text than Transformers."""
    entries = _entries(tokenizer, kind)

    def decode(tokens: list[int]) -> str:
        return _text([entries[token] for token in tokens], kind)

    if fault := tokenizer_files.misspelt(tokenizer, decode):
        raise UserError(f"llama.cpp would write {fault}. {families.WITHOUT}")


def stands_for_spaces(backend: Tokenizer, token: str) -> bool:
    """Whether the tokenizer's normalizer makes this token out of a text with spaces."""
    if not _has_spaces(token) or not backend.normalizer:
        return False
    return bool(backend.normalizer.normalize_str(token.replace(SPACE, " ")) == token)


def _has_spaces(token: str) -> bool:
    """Within a token such as <end▁of▁turn>, the sign is part of a name that templates write."""
    return token.strip(SPACE) != token


def _merges(tokenizer: PreTrainedTokenizerBase) -> list[list[str]]:
    return list(json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])


def _entries(tokenizer: PreTrainedTokenizerBase, kind: str) -> dict[int, Entry]:
    added, unknown = tokenizer.added_tokens_decoder, tokenizer.unk_token_id
    merged = {SPACE, *map("".join, _merges(tokenizer))}

    def entry(number: int, token: str) -> Entry:
        if kind == "llama" and number == unknown:
            return token, TokenType.UNKNOWN
        if kind == "llama" and re.fullmatch("<0x[0-9A-F]{2}>", token):
            return token, TokenType.BYTE
        if number not in added:
            return token, TokenType.NORMAL
        if added[number].special and token not in _SHOWN:
            return token, TokenType.CONTROL
        if kind != "llama" or not _has_spaces(token):
            return token, TokenType.USER_DEFINED
        # llama.cpp matches and prints a user's token as it is spelled, and Gemma's runs of spaces
        # are such tokens. Only in a normal token does it take the sign for a space.
        spaced = token.replace(SPACE, " ")
        if added[number].normalized and stands_for_spaces(tokenizer.backend_tokenizer, token):
            return spaced, TokenType.USER_DEFINED
        # With real spaces, a token that no merge makes is printed, and never found in a text.
        return token if token in merged else spaced, TokenType.NORMAL

    return {number: entry(number, token) for token, number in tokenizer.get_vocab().items()}


def _text(entries: list[Entry], kind: str) -> str:
    """Returns what llama.cpp prints for the tokens of an answer."""
    pieces = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback()])
    decoder = pieces if kind == "llama" else decoders.ByteLevel()
    text, run = "", []
    for token, token_type in entries:
        if token_type in (TokenType.NORMAL, TokenType.BYTE):
            run.append(token)
        elif token_type == TokenType.USER_DEFINED:
            text, run = text + decoder.decode(run) + token, []
    return str(text + decoder.decode(run))
