"""Gives an export a chat template that OpenVINO GenAI renders as Transformers does."""

import tempfile
from pathlib import Path
from typing import Any

import openvino_genai
from transformers import PreTrainedTokenizerBase

from stages.core.data import rendering, served_template, tokenization
from stages.core.data.served import Served
from stages.core.data.served_template import ASKED, CHATS, PROMPT, Template
from stages.core.data.turns import Message
from stages.core.errors import UserError
from stages.core.formats.openvino import exporter, token_check

_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
_TOOL = {
    "type": "function",
    "function": {"name": "weather", "description": "Tells it", "parameters": _PARAMETERS},
}
# GenAI's engine lacks these filters, but takes any macro for one. Jinja keeps to its own.
_FILTERS = (
    "{%- macro capitalize(s) %}{{ s[:1].upper() ~ s[1:].lower() }}{% endmacro -%}"
    "{%- macro title(s) %}{{ s.title() }}{% endmacro -%}"
    "{%- macro replace(s, old, new) %}{{ s.replace(old, new) }}{% endmacro -%}"
)


def to_export(served: Served) -> Template | None:
    """Returns the best of the served templates that GenAI can run, with any filters that it lacks.

    It refuses a model to which GenAI would give other tokens than Transformers.
    """
    expected = served_template.today(served.checkpoint, served.chat)
    converted = _converted(expected)
    if not served.chat_templates:
        require_same_tokens(converted, expected)
        return None
    expected.chat_template = expected.chat_template or rendering.plain_template(expected)
    for number, template in enumerate(served.chat_templates):
        takes_tools = not number and isinstance(template, dict) and "tool_use" in template
        for tried in (template, served_template.opened(_FILTERS, template)):
            default = tried["default"] if isinstance(tried, dict) else tried
            if not (fault := _fault(converted, default, expected, [_TOOL] * takes_tools)):
                converted.set_chat_template(default)
                require_same_tokens(converted, expected)
                return tried
    raise UserError(
        f"OpenVINO GenAI cannot run the model's chat template as Transformers does ({fault}). "
        "Its engine lacks `.format`, `%`, `splitlines` and adjacent string literals, among others. "
        "Rewrite that place in chat_template.jinja or tokenizer_config.json; for a model from the "
        "hub, in a copy from `hf download --local-dir`, which you then name as `model`."
    )


def _converted(tokenizer: PreTrainedTokenizerBase) -> Any:
    """Returns the tokenizer as GenAI opens it, once that is seen to write the same text."""
    with tempfile.TemporaryDirectory() as folder:
        exporter.write_tokenizer(Path(folder), tokenizer)
        converted = openvino_genai.Tokenizer(folder)
    token_check.require_same_text(converted, tokenizer)
    return converted


def require_same_tokens(converted: Any, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns the tokens of `PROMPT`, once GenAI's tokenizer is seen to give the same."""
    for _ in range(2):  # The clock may tick between the two.
        expected = tokenization.encode_prompt(tokenizer, PROMPT)
        templated = bool(tokenizer.chat_template)
        text = converted.apply_chat_template(ASKED, True) if templated else PROMPT
        tokens = converted.encode(text, add_special_tokens=not templated).input_ids.data[0].tolist()
        if tokens == expected:
            return expected
    theirs, ours = (tokenizer.convert_ids_to_tokens(ids) for ids in (tokens, expected))
    raise UserError(
        f"OpenVINO GenAI would give the model other tokens than Transformers does: {theirs} for "
        f"{ours}. Install the packages in requirements.txt, or choose another model."
    )


def _fault(
    converted: Any, template: str, tokenizer: PreTrainedTokenizerBase, tools: rendering.Tools
) -> str | None:
    """Returns how GenAI fails on a chat that the original template takes, if it does."""
    tokenization.encode_prompt(tokenizer, PROMPT)  # It refuses a template that takes none at all.
    requests: list[tuple[list[Message], rendering.Tools]] = [(chat, ()) for chat in CHATS]
    for chat, given in requests + [(ASKED, tools)] * bool(tools):
        if (before := served_template.prompt(tokenizer, chat, given, strict=True)) is None:
            continue
        try:
            rendered = converted.apply_chat_template(chat, True, template, list(given) or None)
        except RuntimeError as error:
            lines = str(error).rpartition("Minja's error: ")[2].strip().splitlines()
            return " ".join(line.strip()[:200] for line in lines[:2])
        if rendered not in (
            before,
            served_template.prompt(tokenizer, chat, given),
        ):  # The clock may tick.
            return f"it gives {rendered[-200:]!r} for {before[-200:]!r}"
    return None
