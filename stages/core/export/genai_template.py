"""Gives an export a chat template that OpenVINO GenAI renders as Transformers does."""

import datetime
import json
import tempfile
from pathlib import Path
from typing import Any

import openvino_genai
from transformers import PreTrainedTokenizerBase

from stages.core.data import rendering, tokenization
from stages.core.data.settings import Chat
from stages.core.errors import UserError
from stages.core.export import openvino_ir

PROMPT = "What is the capital of France?"
_ASKED = [{"role": "user", "content": PROMPT}]
_CHATS = [
    _ASKED,
    [
        *_ASKED,
        {"role": "assistant", "content": "Paris."},
        {"role": "user", "content": "And Spain?"},
    ],
    [{"role": "system", "content": "Be brief."}, *_ASKED],
]
# GenAI's engine lacks these filters, but takes any macro for one. Jinja keeps to its own.
_FILTERS = (
    "{%- macro capitalize(s) %}{{ s[:1].upper() ~ s[1:].lower() }}{% endmacro -%}"
    "{%- macro title(s) %}{{ s.title() }}{% endmacro -%}"
    "{%- macro replace(s, old, new) %}{{ s.replace(old, new) }}{% endmacro -%}"
)


def to_export(checkpoint: Path, chat: Chat) -> str | dict[str, str] | None:
    """Returns the chat template, with `chat.options` as its defaults.

    It refuses a model to which GenAI would give other tokens than Transformers does.
    """
    expected = today(checkpoint, chat)
    with tempfile.TemporaryDirectory() as folder:
        openvino_ir.write_tokenizer(Path(folder), expected)
        converted = openvino_genai.Tokenizer(folder)
    if not (template := expected.chat_template):
        require_same_tokens(converted, expected)
        return None
    defaults = "".join(
        f"{{%- if {name} is not defined %}}{{% set {name} = {_literal(value)} %}}{{% endif -%}}"
        for name, value in chat.options.items()
    )
    several = template if isinstance(template, dict) else {"default": template}
    for opening in (defaults, defaults + _FILTERS):
        # An opening must not swallow the white space with which a template starts.
        changed = {
            k: opening + "{{ '' }}" * bool(opening and one[:1].isspace()) + one
            for k, one in several.items()
        }
        if fault := _fault(converted, changed["default"], expected):
            continue
        converted.set_chat_template(changed["default"])
        require_same_tokens(converted, expected)
        return changed if isinstance(template, dict) else changed["default"]
    raise UserError(
        f"OpenVINO GenAI cannot run the model's chat template as Transformers does ({fault}). "
        "Its engine lacks `.format`, `%`, `splitlines` and adjacent string literals, among others. "
        "Rewrite that place in chat_template.jinja or tokenizer_config.json; for a model from the "
        "hub, in a copy from `hf download --local-dir`, which you then name as `model`."
    )


def today(checkpoint: Path, chat: Chat) -> PreTrainedTokenizerBase:
    """Returns the tokenizer with the real date and time, which an export shows."""
    tokenizer = tokenization.load_tokenizer(checkpoint)
    return rendering.configure(tokenizer, chat, lambda form: datetime.datetime.now().strftime(form))


def require_same_tokens(converted: Any, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns the tokens of `PROMPT`, once GenAI's tokenizer is seen to give the same."""
    for _ in range(2):  # The clock may tick between the two.
        expected = tokenization.encode_prompt(tokenizer, PROMPT)
        templated = bool(tokenizer.chat_template)
        text = converted.apply_chat_template(_ASKED, True) if templated else PROMPT
        found = converted.encode(text, add_special_tokens=not templated).input_ids.data[0].tolist()
        if found == expected:
            return expected
    theirs, ours = (tokenizer.convert_ids_to_tokens(one) for one in (found, expected))
    raise UserError(
        f"OpenVINO GenAI would give the model other tokens than Transformers does: {theirs} for "
        f"{ours}. Install the packages in requirements.txt, or choose another model."
    )


def _fault(converted: Any, template: str, tokenizer: PreTrainedTokenizerBase) -> str | None:
    """Returns how GenAI fails on a chat that the original template takes, if it does."""
    for number, chat in enumerate(_CHATS):
        try:
            expected = [rendering.render(tokenizer, chat, to_answer=True, strict=True)]
        except rendering.UnusableError:
            if not number:
                tokenization.encode_prompt(tokenizer, PROMPT)  # It raises the error for that.
            continue
        try:
            found = converted.apply_chat_template(chat, True, template)
        except RuntimeError as error:
            lines = str(error).rpartition("Minja's error: ")[2].strip().splitlines()
            return " ".join(one.strip()[:200] for one in lines[:2])
        expected.append(rendering.render(tokenizer, chat, to_answer=True))  # The clock may tick.
        if found not in expected:
            return f"it gives {found[-200:]!r} for {expected[0][-200:]!r}"
    return None


def _literal(value: Any) -> str:
    """Returns a JSON value as both engines read it."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
