"""Gives exports a chat template with which any server prompts the model as this run does."""

import datetime
import difflib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from stages.core.data import rendering, spelling_out, tokenization, tool_lists
from stages.core.data.settings import Chat
from stages.core.data.turns import Message
from stages.core.errors import UserError

Template = str | dict[str, str]  # one, or several by their names

PROMPT = "What is the capital of France?"
ASKED = [{"role": "user", "content": PROMPT}]
CHATS = [
    ASKED,
    [
        *ASKED,
        {"role": "assistant", "content": "Paris."},
        {"role": "user", "content": "And Spain?"},
    ],
    [{"role": "system", "content": "Be brief."}, *ASKED],
]
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r", "\t": r"\t"})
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
_ALIKE = tool_lists.MACROS + tool_lists.FILLED_IN
_TOOLS = r"""
    if tools
        set spelled = namespace(text='<tools>\n')
        for tool in tools
            set spelled.text = spelled.text ~ tool_json(tool) ~ '\n'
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


def candidates(
    checkpoint: Path,
    chat: Chat,
    with_tools: bool = False,
    conversations: Iterable[rendering.Tools] = (),
) -> list[Template]:
    """Returns the templates that will do, the best first, or none for a model that needs none.

    Each has `chat.system` and `chat.options` as its defaults. `with_tools`, it also takes tools as
    tuning wrote them, where the original has no place for them. `conversations` yields the tools
    of each one in the data, and is read only as far as needed.
    """
    expected = today(checkpoint, chat)
    known = rendering.variables(rendering.source(expected))
    for name in sorted(chat.options.keys() - known):
        nearest = difflib.get_close_matches(name, sorted(known), 1)
        raise UserError(
            f"chat.options has {name}, which the model's chat template does not read. "
            + (f"Write {nearest[0]}, or remove it." if nearest else "Remove it.")
        )
    first = next(conversations := iter(conversations), None)
    lists_tools = tool_lists.takes_tools(rendering.source(expected))
    tunes_its_list = lists_tools and bool(first or any(conversations))
    if expected.chat_template:
        defaults = _statements(_ALIKE * tunes_its_list) + _defaults(expected, chat, with_tools)
    elif first is not None:
        defaults = _statements(_CALLS + _RESULTS + _ALIKE + _TOOLS)
        expected.chat_template = rendering.plain_template(expected)
    else:
        return []
    template = expected.chat_template
    several = template if isinstance(template, dict) else {"default": template}
    if "default" not in several:
        raise UserError(
            f"the model has the chat templates {', '.join(several)}, and none to use by default. "
            "In a copy of the model, save one of them as chat_template.jinja."
        )
    if tunes_its_list:
        several = {name: tool_lists.with_macros(text) for name, text in several.items()}
    return [
        opened(defaults, templates if isinstance(template, dict) else templates["default"])
        for templates in _ways_to_serve(several, tunes_its_list)
    ]


def opened(statements: str, template: Template) -> Template:
    """Returns the template, or each of them, with the statements before it."""
    if isinstance(template, dict):
        return {name: rendering.opened(statements, text) for name, text in template.items()}
    return rendering.opened(statements, template)


def _ways_to_serve(templates: dict[str, str], tuned_on_tools: bool) -> Iterator[dict[str, str]]:
    """Yields the templates to try, the best first.

    Given tools, Transformers changes to the template named `tool_use`. GenAI and Ollama know only
    the default one, so that gets both. Only a model that is not tuned on tools can do without.
    """
    if "tool_use" in templates:
        # Jinja drops the last line break of a template, and the spaces before a statement.
        tool_use, default = (
            rendering.opened(statement, templates[name].removesuffix("\n")) + "{{ '' }}"
            for statement, name in [("{% if tools %}", "tool_use"), ("{% else %}", "default")]
        )
        yield templates | {"default": tool_use + default + "{% endif %}"}
        if tuned_on_tools:
            return
    yield templates


def _defaults(tokenizer: PreTrainedTokenizerBase, chat: Chat, with_tools: bool) -> str:
    """Returns the statements that go before the model's own template."""
    opening = "".join(
        f"{{%- if {name} is not defined %}}{{% set {name} = {_literal(value)} %}}{{% endif -%}}"
        for name, value in chat.options.items()
    )
    if chat.system:
        # Where a template trims it, only Jinja would take off a wide or a no-break space.
        turns = [{"role": "system", "content": text} for text in (chat.system.strip(), chat.system)]
        trimmed, whole = (prompt(tokenizer, [turn, *ASKED]) for turn in turns)
        turn = _literal(turns[trimmed != whole])
        opening += (
            f"{{%- if messages[0].role != 'system' %}}{{% set messages = [{turn}] + messages %}}"
            "{% endif -%}"
        )
    needed = _spelling(tokenizer) if with_tools else ""
    # Each server has its own way with a system turn that the template would skip.
    if with_tools or chat.system or rendering.skips_system(tokenizer):
        needed += _NO_SYSTEM * (prompt(tokenizer, CHATS[-1], strict=True) is None)
    return opening + _statements(needed)


def _statements(lines: str) -> str:
    """Returns each line in Jinja's tags. One that starts with `print` is an expression."""
    return "".join(
        f"{{{{- {line.removeprefix('print ')} -}}}}\n"
        if line.startswith("print ")
        else f"{{%- {line} -%}}\n"
        for line in filter(None, map(str.strip, lines.splitlines()))
    )


def prompt(
    tokenizer: PreTrainedTokenizerBase,
    chat: list[Message],
    tools: rendering.Tools = (),
    strict: bool = False,
) -> str | None:
    """Returns the text before the answer to a chat as it is tuned, if the template takes it."""
    chat, tools = spelling_out.fitted(tokenizer, chat, tools, lambda _: None)
    try:
        return rendering.render(tokenizer, chat, tools, to_answer=True, strict=strict)
    except rendering.UnusableError:
        return None


def _spelling(tokenizer: PreTrainedTokenizerBase) -> str:
    """Returns the statements that spell out whatever tuning does of a tool's use."""
    call = {"type": "function", "function": {"name": "look_up", "arguments": {}}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    chat: list[Any] = [*ASKED, reply, {"role": "tool", "content": "Paris"}]
    turns, tools = spelling_out.fitted(tokenizer, chat, [call], lambda _: None)
    needed = _CALLS * ("tool_calls" not in turns[-2]) + _RESULTS * (turns[-1]["role"] != "tool")
    return str(needed + (_ALIKE + _TOOLS) * (not tools))


def today(checkpoint: Path, chat: Chat) -> PreTrainedTokenizerBase:
    """Returns the tokenizer with the real date and time, which an export shows."""
    tokenizer = tokenization.load_tokenizer(checkpoint)
    return rendering.configure(tokenizer, chat, lambda form: datetime.datetime.now().strftime(form))


def _literal(value: Any) -> str:
    """Returns a JSON value as both engines read it."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if isinstance(value, str):  # Only Jinja reads a character by its number.
        return f'"{value.translate(_ESCAPES)}"'
    return "none" if value is None else json.dumps(value)
