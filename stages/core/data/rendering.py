"""Renders chats with the model's own template, in the same way for every stage."""

import datetime
import itertools
import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, wraps
from os.path import commonprefix
from typing import Any, TypeVar

from jinja2 import Environment, TemplateError
from transformers import PreTrainedTokenizerBase

from stages.core.data.settings import Chat
from stages.core.data.turns import REASONING, Message, dumped
from stages.core.errors import first_line

T = TypeVar("T")
Tools = Sequence[dict[str, Any]]
STAND_IN = "\ue000reply\ue001"  # No template strips or escapes private-use characters.
_TURN_AFTER_TURN = (
    "{% for turn in messages %}{{ turn.content }}"
    "{{ eos_token if turn.role == 'assistant' else '\\n' }}{% endfor %}"
)
# What `chat_template.encode` and `tokenization.encode_prompt` write where there is no template.
_PLAIN = (
    "{% set plain = namespace(text='', joined=true) %}{% for turn in messages %}"
    "{% set content = turn.content or '' %}"
    "{% if not plain.joined and plain.text.rstrip() == plain.text "
    "and content.lstrip() == content %}{% set plain.text = plain.text ~ '\\n' %}{% endif %}"
    "{% set plain.joined = turn.role == 'assistant' %}"
    "{% set plain.text = plain.text ~ content ~ ((eos_token or '\\n') if plain.joined else '') %}"
    "{% endfor %}{{ plain.text }}"
)


class UnusableError(Exception):
    """Says why a conversation has to be left out."""


def configure(
    tokenizer: PreTrainedTokenizerBase, chat: Chat, clock: Callable[[str], str] | None = None
) -> PreTrainedTokenizerBase:
    """Makes `tokenizer` render with the run's system prompt, options and date.

    `clock` takes the place of that date.
    """
    tokenizer.default_system = chat.system
    if chat.system and not tokenizer.chat_template:  # Only a template can carry it to a server.
        tokenizer.chat_template = _bos(tokenizer) + _TURN_AFTER_TURN
    clock = clock or datetime.datetime.fromisoformat(chat.date).strftime
    tokenizer.apply_chat_template = partial(
        type(tokenizer).apply_chat_template, tokenizer, strftime_now=clock, **chat.options
    )
    return tokenizer


def plain_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """Returns the template with which a server prompts a model that was tuned without one."""
    return _bos(tokenizer) + _PLAIN


def _bos(tokenizer: PreTrainedTokenizerBase) -> str:
    return "{{ bos_token }}" if tokenizer.encode("a")[0] == tokenizer.bos_token_id else ""


def source(tokenizer: PreTrainedTokenizerBase) -> str:
    """Returns the text of the chat template, or of all of them if there are several."""
    template = tokenizer.chat_template or ""
    return "\n".join(template.values()) if isinstance(template, dict) else str(template)


def variables(template: str) -> set[str]:
    """Returns the names in the template's code, apart from those of attributes."""
    tokens = [token[1:] for token in Environment().lex(template)]
    pairs = itertools.pairwise(tokens)
    return {text for (_, before), (kind, text) in pairs if kind == "name" and before != "."}


def opened(opening: str, template: str) -> str:
    """Returns the template after `opening`, which then swallows none of its white space."""
    return opening + "{{ '' }}" * bool(opening and template[:1].isspace()) + template


def with_system(tokenizer: PreTrainedTokenizerBase, messages: list[Message]) -> list[Message]:
    """Returns the conversation with the run's system prompt, unless it brings its own."""
    system = getattr(tokenizer, "default_system", None)
    lacks = system and messages[0]["role"] != "system"
    return [{"role": "system", "content": system}, *messages] if lacks else messages


def render(
    tokenizer: PreTrainedTokenizerBase,
    messages: list[Message],
    tools: Tools = (),
    to_answer: bool = False,
    strict: bool = False,
) -> str:
    """Returns the conversation as text, or raises `UnusableError`.

    If it is `to_answer`, the text ends with the opening of a reply. If `strict`, a template that
    refuses or skips a system turn refuses the conversation. Otherwise it opens the user's turn.
    """
    keeps_system = strict and messages[0]["role"] == "system"
    messages = with_system(tokenizer, messages)
    if messages[0]["role"] == "system" and skips_system(tokenizer):
        messages = _without_system(messages)
        if keeps_system or messages[0]["role"] == "system":
            raise UnusableError("the chat template leaves out their system turn")
    return _rendered(tokenizer, messages, tools, to_answer, keeps_system)


def _rendered(
    tokenizer: PreTrainedTokenizerBase,
    messages: list[Message],
    tools: Tools,
    to_answer: bool,
    keeps_system: bool,
) -> str:
    options = {"tools": list(tools)} if tools else {}
    refusals, text = [], source(tokenizer)
    if re.search(r"""[.'"]type\b""", text) and "image" in text and "string" not in text:
        # A multimodal model's template may take only lists of parts.
        messages = [
            turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages
        ]
    # Some templates know no system role, and some take a call's arguments as text.
    for turns in [messages] if keeps_system else [messages, _without_system(messages)]:
        for spelled in (False, True):
            given = [_for_template(turn, spelled) for turn in turns]
            try:
                return str(
                    tokenizer.apply_chat_template(
                        given, add_generation_prompt=to_answer, tokenize=False, **options
                    )
                )
            except (TemplateError, TypeError) as error:
                refusals.append(error)
    raise UnusableError(f"the chat template refuses them ({first_line(refusals[-2])})")


def _without_system(messages: list[Message]) -> list[Message]:
    roles = [turn["role"] for turn in messages[:2] if isinstance(turn["content"], str)]
    if roles != ["system", "user"]:
        return messages
    system, user, *rest = messages
    return [user | {"content": f"{system['content']}\n\n{user['content']}"}, *rest]


def _for_template(message: Message, spell_arguments: bool) -> Message:
    given = {key: value for key, value in message.items() if key != "weight"}
    if thought := message.get("reasoning_content"):  # Templates differ in their name for it.
        given |= dict.fromkeys(REASONING, thought)
    if spell_arguments and "tool_calls" in message:
        calls = message["tool_calls"]
        given["tool_calls"] = [
            with_arguments(call, dumped(call["function"]["arguments"])) for call in calls
        ]
    return given


def with_arguments(call: dict[str, Any], arguments: Any) -> dict[str, Any]:
    """Returns a tool call with other arguments."""
    return call | {"function": call["function"] | {"arguments": arguments}}


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Returns the texts of the tokens that can mark a turn."""
    return [t for t in {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()} if t.strip()]


def closing(after: str, after_last: str, special: list[str]) -> str:
    """Returns what ends a turn, given the text `after` it and that after the last reply.

    That is the special token that follows it, or else the text that follows every reply.
    """
    space = len(after) - len(after.lstrip())
    ends = [space + len(token) for token in special if after.startswith(token, space)]
    return after[: max(ends)] if ends else commonprefix([after, after_last])


def once_per_template(
    probe: Callable[[PreTrainedTokenizerBase], T],
) -> Callable[[PreTrainedTokenizerBase], T]:
    """Remembers what `probe` finds, until the tokenizer gets another template or other options."""
    remembered = lru_cache(maxsize=4)(lambda tokenizer, *_: probe(tokenizer))

    @wraps(probe)
    def lookup(tokenizer: PreTrainedTokenizerBase) -> T:
        return remembered(tokenizer, source(tokenizer), tokenizer.apply_chat_template)

    return lookup


@once_per_template
def skips_system(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the template takes a system turn, and then writes nothing of it."""
    chat = [{"role": "system", "content": STAND_IN}, {"role": "user", "content": "Hello"}]
    try:
        return STAND_IN not in _rendered(tokenizer, chat, (), to_answer=True, keeps_system=True)
    except UnusableError:
        return False


@once_per_template
def closings(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Returns what ends an earlier reply and what ends the last one, or [] if that is not known."""
    exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": STAND_IN}]
    try:
        _, *frames = render(tokenizer, 2 * exchange).split(STAND_IN) if source(tokenizer) else [""]
    except UnusableError:
        return []
    special = special_tokens(tokenizer)
    last = [closing(after, frames[0], special) for after in frames[-1:]]
    return [closing(after, frames[-1], special) for after in frames[:1]] + last
