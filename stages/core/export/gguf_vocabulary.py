"""Describes a tokenizer in GGUF's terms: its tokens, rules, chat template and stop tokens."""

import json
import re
from typing import Any

import gguf
from tokenizers import Regex, pre_tokenizers
from transformers import PreTrainedTokenizerBase

from stages.core.errors import UserError
from stages.core.export.gguf_architecture import WITHOUT
from stages.core.model import generation_config

_SPACE = "\u2581"
_CONTRACTION, _OPENING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS, _BLANKS = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = rf"{_CONTRACTION}|{_OPENING}\p{{L}}+"
_CASED_WORDS = f"{_OPENING}{_UPPER}*{_LOWER}+|{_OPENING}{_UPPER}+{_LOWER}*"
# Text that any two of the ways to split words treat differently.
_TELLING = "Ab  1234567 DON'T it's camelCase.\r\n\n/a  \n b\t(x_1+=.50);\n/ e\u0301t 日本語 २३  "


def _by_pattern(pattern: str) -> Any:
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), in_bytes])


def _splitters() -> dict[tuple[str, bool], Any]:
    """llama.cpp knows each by a name, which also says if a known word skips the merges."""
    gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    digits = pre_tokenizers.Digits(individual_digits=True)
    in_threes = _by_pattern(rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_BLANKS}")
    return {
        ("gpt-2", False): gpt2,
        ("smollm", False): pre_tokenizers.Sequence([digits, gpt2]),
        ("llama-bpe", True): in_threes,
        ("dbrx", False): in_threes,
        ("qwen2", False): _by_pattern(rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_BLANKS}"),
        ("tekken", True): _by_pattern(rf"{_CASED_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_BLANKS}"),
    }


def rules(tokenizer: PreTrainedTokenizerBase) -> tuple[str, str]:
    """Returns llama.cpp's names for the kind of tokenizer and for how it splits words.

    It refuses a tokenizer that llama.cpp has no rules for.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend and type(backend.model).__name__ == "BPE":
        if backend.model.byte_fallback:
            return "llama", "default"
        plain = not backend.normalizer or backend.normalizer.normalize_str(" Aa ﬁ ") == " Aa ﬁ "
        own = backend.pre_tokenizer and backend.pre_tokenizer.pre_tokenize_str(_TELLING)
        for (name, skips), splitter in _splitters().items():
            alike = own == splitter.pre_tokenize_str(_TELLING)
            if plain and alike and skips == backend.model.ignore_merges:
                return "gpt2", name
    raise UserError(
        "this tokenizer splits text by rules that the GGUF writer does not know, so llama.cpp "
        f"would give the model other tokens. {WITHOUT}"
    )


def describe(writer: Any, tokenizer: PreTrainedTokenizerBase, size: int) -> None:
    """Adds the tokenizer, with unused tokens up to the `size` of the model's embedding."""
    kind, splitter = rules(tokenizer)
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    merges = [one.split(" ") if isinstance(one, str) else one for one in model["merges"]]
    by_id = {number: token for token, number in tokenizer.get_vocab().items()}
    tokens = [by_id.get(number, f"[PAD{number}]") for number in range(size)]
    added = tokenizer.added_tokens_decoder

    def type_of(number: int, token: str) -> Any:
        if number not in by_id:
            return gguf.TokenType.UNUSED
        if kind == "llama" and number == tokenizer.unk_token_id:
            return gguf.TokenType.UNKNOWN
        if kind == "llama" and re.fullmatch("<0x[0-9A-F]{2}>", token):
            return gguf.TokenType.BYTE
        if number in added:
            return gguf.TokenType.CONTROL if added[number].special else gguf.TokenType.USER_DEFINED
        return gguf.TokenType.NORMAL

    writer.add_tokenizer_model(kind)
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list(tokens)
    writer.add_token_types([int(type_of(*pair)) for pair in enumerate(tokens)])
    if kind == "gpt2":
        writer.add_token_merges([" ".join(pair) for pair in merges])
    else:  # SentencePiece first makes the piece with the highest score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith(_SPACE))
    for role in ("bos", "unk", "pad"):
        if (number := getattr(tokenizer, f"{role}_token_id")) is not None and number < size:
            getattr(writer, f"add_{role}_token_id")(number)
    writer.add_add_bos_token(tokenizer.encode("a")[0] == tokenizer.bos_token_id)
    if template := tokenizer.chat_template:
        several = template if isinstance(template, dict) else {"default": template}
        writer.add_chat_template([{"name": k, "template": one} for k, one in several.items()])


def describe_generation(
    writer: Any, tokenizer: PreTrainedTokenizerBase, settings: generation_config.Settings
) -> None:
    """Adds the stop tokens and the defaults for sampling, and warns of stops that do not fit."""
    # The first is also what a chat template gets as `eos_token`.
    stops = generation_config.stop_tokens(tokenizer.eos_token_id)
    stops = list(dict.fromkeys(stops + generation_config.stop_tokens(settings.get("eos_token_id"))))
    slots = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, number in zip(slots, stops, strict=False):
        add(number)
    others = tokenizer.convert_ids_to_tokens(stops[len(slots) :])
    if others := [*others, *settings.get("stop_strings", ())]:
        print(
            f"warning: GGUF has no place for the stops {others}. Give them to llama.cpp as `stop`."
        )
    sampling = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
    for key, name in sampling.items() if settings.get("do_sample") else ():
        if key in settings:
            getattr(writer, f"add_sampling_{name}")(settings[key])
