"""Gives an export a chat template that OpenVINO GenAI renders as Transformers does."""

import datetime
import difflib
import json
import tempfile
from pathlib import Path
from typing import Any

import openvino_genai
from transformers import PreTrainedTokenizerBase

from stages.core.data import rendering, spelling_out, tokenization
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

# These rewrite a chat as `spelling_out` does for tuning. All three engines can run them.
_EACH_TURN = """
    set spelled = namespace(turns=[], text='', role='')
    for turn in messages
        if {condition}
            {statements}
            set spelled.turns = spelled.turns + [{{'role': {role}, 'content': spelled.text}}]
        else
            set spelled.turns = spelled.turns + [turn]
        endif
        set spelled.role = turn.role
    endfor
    set messages = spelled.turns
"""
_CALLS = _EACH_TURN.format(
    condition="turn.tool_calls",
    role="turn.role",
    statements=r"""set spelled.text = turn.content or ''
        for call in turn.tool_calls
            set given = call.function.arguments
            set given = (given | tojson) if given is mapping else given
            set body = '{"name": ' ~ (call.function.name | tojson) ~ ', "arguments": ' ~ given ~ '}'
            set gap = '\n' if spelled.text else ''
            set spelled.text = spelled.text ~ gap ~ '<tool_call>\n' ~ body ~ '\n</tool_call>'
        endfor""",
)
_RESULTS = _EACH_TURN.format(
    condition="turn.role == 'tool'",
    role="'user'",
    statements=r"""set spelled.text = '<tool_response>\n' ~ turn.content ~ '\n</tool_response>'
        if spelled.role == 'tool'
            set spelled.text = spelled.turns[-1].content ~ '\n' ~ spelled.text
            set spelled.turns = spelled.turns[:-1]
        endif""",
)
_TOOLS = r"""
    if tools
        set spelled = namespace(text='<tools>\n')
        for tool in tools
            set spelled.text = spelled.text ~ (tool | tojson) ~ '\n'
        endfor
        if messages[0].role == 'system'
            set spelled.text = messages[0].content ~ '\n\n' ~ spelled.text
            set messages = messages[1:]
        endif
        set messages = [{'role': 'system', 'content': spelled.text ~ '</tools>'}] + messages
    endif
"""
_NO_SYSTEM = r"""
    if messages[0].role == 'system' and messages | length > 1
        set opening_turn = messages[0].content ~ '\n\n' ~ messages[1].content
        set messages = [{'role': 'user', 'content': opening_turn}] + messages[2:]
    endif
"""


def to_export(
    checkpoint: Path, chat: Chat, with_tools: bool = False, for_genai: bool = True
) -> str | dict[str, str] | None:
    """Returns the chat template, with `chat.system` and `chat.options` as its defaults.

    `with_tools`, it also takes tools as tuning wrote them, where the original has no place for
    them. `for_genai`, it refuses a model to which GenAI would give other tokens than Transformers.
    """
    expected = today(checkpoint, chat)
    known = rendering.variables(rendering.source(expected))
    for name in sorted(chat.options.keys() - known):
        nearest = difflib.get_close_matches(name, sorted(known), 1)
        raise UserError(
            f"chat.options has {name}, which the model's chat template does not read. "
            + (f"Write {nearest[0]}, or remove it." if nearest else "Remove it.")
        )
    template, defaults = expected.chat_template, _defaults(expected, chat, with_tools)
    several = template if isinstance(template, dict) else {"default": template}
    if not for_genai:
        return template and _as_given(
            template, {n: rendering.opened(defaults, t) for n, t in several.items()}
        )
    with tempfile.TemporaryDirectory() as folder:
        openvino_ir.write_tokenizer(Path(folder), expected)
        converted = openvino_genai.Tokenizer(folder)
    if not template:
        require_same_tokens(converted, expected)
        return None
    for opening in (defaults, defaults + _FILTERS):
        changed = {name: rendering.opened(opening, text) for name, text in several.items()}
        if fault := _fault(converted, changed["default"], expected):
            continue
        converted.set_chat_template(changed["default"])
        require_same_tokens(converted, expected)
        return _as_given(template, changed)
    raise UserError(
        f"OpenVINO GenAI cannot run the model's chat template as Transformers does ({fault}). "
        "Its engine lacks `.format`, `%`, `splitlines` and adjacent string literals, among others. "
        "Rewrite that place in chat_template.jinja or tokenizer_config.json; for a model from the "
        "hub, in a copy from `hf download --local-dir`, which you then name as `model`."
    )


def _as_given(template: object, several: dict[str, str]) -> str | dict[str, str]:
    return several if isinstance(template, dict) else several["default"]


def _defaults(tokenizer: PreTrainedTokenizerBase, chat: Chat, with_tools: bool) -> str:
    """Returns the statements that go before the model's own template."""
    if not tokenizer.chat_template:
        return ""
    opening = "".join(
        f"{{%- if {name} is not defined %}}{{% set {name} = {_literal(value)} %}}{{% endif -%}}"
        for name, value in chat.options.items()
    )
    if chat.system:
        turn = _literal({"role": "system", "content": chat.system})
        opening += (
            f"{{%- if messages[0].role != 'system' %}}{{% set messages = [{turn}] + messages %}}"
            "{% endif -%}"
        )
    needed = _spelling(tokenizer) if with_tools else ""
    try:
        rendering.render(tokenizer, _CHATS[-1], to_answer=True, strict=True)
    except rendering.UnusableError:
        needed += _NO_SYSTEM * bool(with_tools or chat.system)
    return opening + "".join(f"{{%- {line.strip()} -%}}\n" for line in needed.splitlines() if line)


def _spelling(tokenizer: PreTrainedTokenizerBase) -> str:
    """Returns the statements that spell out whatever tuning does of a tool's use."""
    call = {"type": "function", "function": {"name": "look_up", "arguments": {}}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    chat: list[Any] = [*_ASKED, reply, {"role": "tool", "content": "Paris"}]
    turns, tools = spelling_out.fitted(tokenizer, chat, [call], lambda _: None)
    needed = _CALLS * ("tool_calls" not in turns[-2]) + _RESULTS * (turns[-1]["role"] != "tool")
    return str(needed + _TOOLS * (not tools))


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
