"""Finds each reply in a rendered conversation, with the token that ends its turn.

Renderings with stand-ins for the replies show what the template puts around them. Rendering each
beginning instead would fail on templates that treat the last turn differently.
"""

import itertools
from os.path import commonprefix

from transformers import PreTrainedTokenizerBase

from stages.core.data import rendering
from stages.core.data.rendering import STAND_IN, Tools, UnusableError, render
from stages.core.data.spelling_out import END_OF_THOUGHT
from stages.core.data.turns import Message

Span = tuple[int, int]  # of characters
_LOST = "their replies cannot be found in what the chat template makes of them"


def find(
    tokenizer: PreTrainedTokenizerBase, messages: list[Message], tools: Tools
) -> tuple[str, list[Span]]:
    """Returns the rendered text, and where each reply lies in it."""
    text = render(tokenizer, messages, tools)
    if not any(_has_structure(turn) for turn in messages):
        return text, _of_plain_replies(tokenizer, messages, tools, text)
    header, spans = _header(tokenizer), [(0, 0)]
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            spans.append(_of_one(tokenizer, messages, tools, text, index, header, spans[-1][1]))
    return text, spans[1:]


def _has_structure(message: Message) -> bool:
    fields = "tool_calls" in message or "reasoning_content" in message
    return fields or (message["role"] == "assistant" and END_OF_THOUGHT in message["content"])


def _of_plain_replies(
    tokenizer: PreTrainedTokenizerBase, messages: list[Message], tools: Tools, text: str
) -> list[Span]:
    replies = [turn["content"] for turn in messages if turn["role"] == "assistant"]
    masked = [
        turn | {"content": STAND_IN} if turn["role"] == "assistant" else turn for turn in messages
    ]
    frames = render(tokenizer, masked, tools).split(STAND_IN)
    if len(frames) != len(replies) + 1:
        raise UnusableError(_LOST)
    special, spans, end = rendering.special_tokens(tokenizer), [], 0
    for reply, (before, after) in zip(replies, itertools.pairwise(frames), strict=True):
        start = end + len(commonprefix([before, text[end : end + len(before)]]))
        closing = rendering.closing(after, frames[-1], special)
        kept = (form for form in (reply, reply.strip()) if text.startswith(form + after, start))
        if (shown := next(kept, None)) is not None:
            end = start + len(shown)
        elif not closing or (end := text.find(closing, start)) < 0:  # The template rewrote it.
            raise UnusableError(_LOST)
        start -= len(_lead_in(tokenizer)) * text.endswith(_lead_in(tokenizer), 0, start)
        spans.append((start, end + len(closing)))
    return spans


@rendering.once_per_template
def _lead_in(tokenizer: PreTrainedTokenizerBase) -> str:
    """Returns what a served model must write itself before its reply, such as an empty thought."""
    asked = [{"role": "user", "content": "Hello"}]
    answered = render(tokenizer, [*asked, {"role": "assistant", "content": STAND_IN}])
    prompt, before = render(tokenizer, asked, to_answer=True), answered.partition(STAND_IN)[0]
    gap = before.removeprefix(prompt)
    return gap if _header(tokenizer) and before.startswith(prompt) and gap.strip() else ""


@rendering.once_per_template
def _header(tokenizer: PreTrainedTokenizerBase) -> str:
    """Returns the text that opens a reply, both when it is asked for and once it is given."""
    asked = [{"role": "user", "content": "Hello"}]
    answered = render(tokenizer, [*asked, {"role": "assistant", "content": STAND_IN}])
    opened = commonprefix([render(tokenizer, asked, to_answer=True), answered])
    return opened[len(commonprefix([render(tokenizer, asked), opened])) :]


def _of_one(
    tokenizer: PreTrainedTokenizerBase,
    messages: list[Message],
    tools: Tools,
    text: str,
    index: int,
    header: str,
    floor: int,
) -> Span:
    """A template adds text within such a reply. Its data is what changes when that is replaced."""

    def instead(reply: Message) -> str:
        return render(tokenizer, [*messages[:index], reply, *messages[index + 1 :]], tools)

    reply = messages[index]
    marked = reply | {key: STAND_IN for key in ("content", "reasoning_content") if reply.get(key)}
    if "tool_calls" in reply:
        calls = reply["tool_calls"]
        marked["tool_calls"] = [rendering.with_arguments(call, {STAND_IN: 0}) for call in calls]
    elif not reply["content"]:
        marked["content"] = STAND_IN
    if (other := instead(marked)) == text:
        raise UnusableError(_LOST)
    first = len(commonprefix([text, other]))
    last = max(first, len(text) - len(commonprefix([text[::-1], other[::-1]])))

    if header.strip() and (opened := text.rfind(header, floor, first)) >= 0:
        start = opened + len(header)
    else:
        start = min(
            first, len(commonprefix([text, instead({"role": "assistant", "content": STAND_IN})]))
        )
    # A turn that calls a tool may have an ending of its own.
    alone = render(tokenizer, messages[: index + 1], tools).rstrip()
    endings = [token for token in rendering.special_tokens(tokenizer) if alone.endswith(token)]
    endings += filter(None, rendering.closings(tokenizer))
    ends = [at + len(token) for token in endings if (at := text.find(token, last)) >= 0]
    return start, min(ends, default=last)
