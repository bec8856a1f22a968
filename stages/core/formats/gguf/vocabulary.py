"""Describes a tokenizer in GGUF's terms: its tokens, rules, chat template and stop tokens."""

import json
import unicodedata
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import gguf
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from stages.core.data import rendering, tokenization, tokenizer_files
from stages.core.errors import UserError
from stages.core.formats.gguf import architecture, families, token_list
from stages.core.formats.gguf.token_list import SPACE
from stages.core.model import generation_config

# llama.cpp ends an answer at each of these, though the last three were meant for filling in code.
STOPS = ("eos", "eot", "eom", "fim_pad", "fim_sep", "fim_rep")
# llama-server gives a template these whether or not a request does.
_ALWAYS_SET = {"enable_thinking": True, "date_string": "today", "datetime": "now"}
_CONTRACTION, _OPENING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS, _BLANKS = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = rf"{_CONTRACTION}|{_OPENING}\p{{L}}+"
_CASED_WORDS = f"{_OPENING}{_UPPER}*{_LOWER}+|{_OPENING}{_UPPER}+{_LOWER}*"
_CASED_WHOLE = "|".join(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS.split("|"))
_MARKED_WORDS = rf"{_CONTRACTION}|{_OPENING}[\p{{L}}\p{{M}}]+"
_NO_MARKS = r" ?[^\s\p{L}\p{M}\p{N}]+"
# Phi's special tokens swallow the white space beside them. In a chat, the template can drop it.
_STRIPPED = (
    "{{%- set kept = namespace(parts=[]) -%}}{{%- for part in whole.split({token}) -%}}"
    "{{%- set part = part.lstrip() if {after} and not loop.first else part -%}}"
    "{{%- set part = part.rstrip() if {before} and not loop.last else part -%}}"
    "{{%- set kept.parts = kept.parts + [part] -%}}{{%- endfor -%}}"
    "{{%- set whole = kept.parts | join({token}) -%}}"
)
# Text that any two of the ways to split words treat differently.
_TELLING = "Ab  1234567 DON'T it's camelCase.\r\n\n/a  \n b\t(x_1+=.50);\n/ e\u0301t 日本語 २३  "


class Rules(NamedTuple):
    """How llama.cpp is to tokenize, in its own names."""

    kind: str
    splitter: str = "default"
    space_prefix: bool = False  # at the start of a text, and after each special token
    opening: str = ""  # for the template, where only the start of a text gets a space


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
        ("qwen35", False): _by_pattern(rf"{_MARKED_WORDS}|\p{{N}}|{_NO_MARKS}[\r\n]*|{_BLANKS}"),
        ("gpt-4o", False): _by_pattern(
            rf"{_CASED_WHOLE}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_BLANKS}"
        ),
        ("tekken", True): _by_pattern(rf"{_CASED_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_BLANKS}"),
    }


def rules(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> Rules:
    """Returns the rules under which llama.cpp gives the tokenizer's own tokens, or refuses it."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    fault = "splits text by rules that GGUF cannot express"
    may_strip = config.model_type == "phi3" and tokenizer.chat_template
    for token in tokenizer.added_tokens_decoder.values():
        if token.single_word or ((token.lstrip or token.rstrip) and not may_strip):
            backend, fault = None, f"matches {token} by the text around it, as GGUF cannot"
    if backend and type(backend.model).__name__ == "BPE":
        # llama.cpp does not bring Unicode into its usual form, which nearly all text has.
        texts = [unicodedata.normalize("NFC", f"{_TELLING}ﬁ …{tokenizer_files.CODE}")]
        if tokenizer.chat_template:
            chat = [{"role": role, "content": texts[0]} for role in ("user", "assistant", "user")]
            texts = [rendering.render(tokenizer, chat[:n], to_answer=True) for n in (1, 3)]
        expected = [tokenization.encode_text(tokenizer, text) for text in texts]
        for candidate, twin in _twins(backend):
            encoded = (twin.encode(candidate.opening + t, add_special_tokens=False) for t in texts)
            if [encoding.ids for encoding in encoded] == expected:
                return candidate
    raise UserError(
        f"this tokenizer {fault}, so llama.cpp would give the model other tokens. "
        f"{families.WITHOUT}"
    )


def _twins(backend: Tokenizer) -> Iterator[tuple[Rules, Tokenizer]]:
    """Yields each set of rules that may fit, with a tokenizer that acts as llama.cpp would."""
    described = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    for token in described["added_tokens"]:
        token["normalized"] &= token_list.stands_for_spaces(backend, token["content"])
    described["model"] = {key: described["model"][key] for key in ("type", "vocab", "merges")}
    twin = Tokenizer.from_str(json.dumps(described | {"normalizer": None}))
    pieces = backend.pre_tokenizer and backend.pre_tokenizer.pre_tokenize_str(_TELLING)
    alike = {key: s for key, s in _splitters().items() if s.pre_tokenize_str(_TELLING) == pieces}
    for name, skips in sorted(alike, key=lambda key: key[1] != backend.model.ignore_merges):
        if skips == backend.model.ignore_merges or _merges_make_every_token(twin):
            twin.pre_tokenizer, twin.model.ignore_merges = alike[name, skips], skips
            yield Rules("gpt2", name), twin
    # llama.cpp aborts on a byte that has no token.
    if all(twin.token_to_id(f"<0x{byte:02X}>") is not None for byte in range(256)):
        twin.pre_tokenizer, twin.model.ignore_merges, twin.model.byte_fallback = None, False, True
        for prefix, opening in [(True, ""), (False, ""), (False, " ")]:
            steps = [normalizers.Prepend(SPACE * prefix), normalizers.Replace(" ", SPACE)]
            twin.normalizer = normalizers.Sequence(steps[not prefix :])
            yield Rules("llama", space_prefix=prefix, opening=opening), twin


def _merges_make_every_token(twin: Tokenizer) -> bool:
    """Then it makes no difference whether a known word skips them, as gpt-oss's do."""
    model, added = twin.model, twin.get_added_tokens_decoder()
    model.ignore_merges = False
    tokens = twin.get_vocab(with_added_tokens=False).items()
    return all(len(model.tokenize(token)) == 1 for token, number in tokens if number not in added)


def describe(
    writer: Any,
    tokenizer: PreTrainedTokenizerBase,
    settings: generation_config.Settings,
    config: PreTrainedConfig,
) -> None:
    """Adds all that a request with no settings needs to be answered as in Transformers."""
    matching = rules(tokenizer, config)
    writer.add_tokenizer_model(matching.kind)
    writer.add_tokenizer_pre(matching.splitter)
    token_list.describe(writer, tokenizer, matching.kind, config)
    if matching.kind == "llama":
        writer.add_add_space_prefix(matching.space_prefix)
    stops = generation_config.stop_tokens(settings.get("eos_token_id", tokenizer.eos_token_id))
    stops = sorted(set(stops), key=lambda number: (number != tokenizer.eos_token_id, number))
    numbers = dict(zip(STOPS, stops, strict=False))
    for role in ("bos", "unk", "pad"):
        if (number := getattr(tokenizer, f"{role}_token_id")) in range(config.vocab_size):
            numbers[role] = number
    if stops:  # Where a file names no BOS, llama.cpp takes an ordinary token for it.
        numbers.setdefault("bos", stops[0])
    for role, number in numbers.items():
        writer.add_uint32(getattr(gguf.Keys.Tokenizer, f"{role.upper()}_ID"), number)
    # llama-server then takes the template's own BOS off. It must add none that the template lacks.
    bos = tokenization.bos_prefix(tokenizer)
    writer.add_add_bos_token(tokenization.encode_prompt(tokenizer, "a")[:1] == bos)
    roles = numbers.keys() & {"bos", "eos"}
    served = {f"{role}_token": tokenizer.convert_ids_to_tokens(numbers[role]) for role in roles}
    template = tokenizer.chat_template or rendering.plain_template(tokenizer)
    several = template if isinstance(template, dict) else {"default": template}
    pinned = {k: _pinned(text, tokenizer, served, matching.opening) for k, text in several.items()}
    writer.add_chat_template([{"name": name, "template": text} for name, text in pinned.items()])

    for key, value in generation_config.sampling(settings).items():
        getattr(writer, f"add_sampling_{key.replace('temperature', 'temp')}")(value)
    writer.add_sampling_sequence("penalties;temperature;top_k;top_p;min_p")  # Transformers' order
    if (penalty := settings.get("repetition_penalty", 1)) != 1:
        writer.add_sampling_penalty_repeat(penalty)
        writer.add_sampling_penalty_last_n(architecture.context_length(config))


def _pinned(
    template: str, tokenizer: PreTrainedTokenizerBase, served: dict[str, str], opening: str
) -> str:
    """Returns the template with Transformers' values for the variables that llama-server sets."""
    special = tokenizer.special_tokens_map
    differing = {name for name in special | served if special.get(name) != served.get(name)}
    chat = [{"role": "user", "content": "Hello"}]
    ask = partial(tokenizer.apply_chat_template, chat, add_generation_prompt=True)
    read = rendering.variables(template)
    differing |= {k for k in read & {*_ALWAYS_SET} if ask(**{k: _ALWAYS_SET[k]}) != ask()}
    literals = {name: json.dumps(token, ensure_ascii=False) for name, token in special.items()}
    statements = "".join(
        f"{{%- set {name} = {literals.get(name, 'undefined_value')} -%}}"
        for name in sorted(differing & read)
    )
    return _stripping(
        rendering.opened(statements + "{{ ' ' }}" * bool(opening), template), tokenizer
    )


def _stripping(template: str, tokenizer: PreTrainedTokenizerBase) -> str:
    """Returns the template, with its output rid of the white space that tokens would swallow."""
    steps = "".join(
        _STRIPPED.format(
            token=json.dumps(token.content, ensure_ascii=False),
            after=json.dumps(token.rstrip),
            before=json.dumps(token.lstrip),
        )
        for token in tokenizer.added_tokens_decoder.values()
        if token.lstrip or token.rstrip
    )
    if not steps:
        return template
    return (
        rendering.opened("{%- set whole %}", template.removesuffix("\n"))
        + f"{{{{ '' }}}}{{% endset %}}{steps}{{{{ whole }}}}"
    )
