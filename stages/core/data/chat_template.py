"""Turns a conversation into one example, in which only the assistant's tokens are scored."""

import itertools
from os.path import commonprefix

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from stages.core.base.errors import first_line
from stages.core.data.examples import Example

Messages = list[dict[str, str]]
Span = tuple[int, int]  # of characters
_STAND_IN = "\ue000reply\ue001"  # No template strips or escapes private-use characters.
_LONGEST_TOKEN = 128  # characters; text beyond `seqlen` of these is not tokenized


class UnusableError(Exception):
    """Says why a conversation has to be left out."""


def encode(
    tokenizer: PreTrainedTokenizerBase, messages: Messages, seqlen: int, opening: list[int]
) -> Example:
    """Returns the conversation's tokens, with the replies scored, or raises `UnusableError`.

    `opening` goes first if there is no template to open the text.
    """
    if any(one["role"] == "tool" for one in messages):
        raise UnusableError("they use tools")
    replies = [i for i, one in enumerate(messages) if one["role"] == "assistant"]
    if not any(messages[index]["content"].strip() for index in replies):
        raise UnusableError("they have no reply")
    messages = messages[: replies[-1] + 1]
    text, spans = (_templated if tokenizer.chat_template else _plain)(tokenizer, messages)
    tokens, learnt = _tokenized(tokenizer, text[: seqlen * _LONGEST_TOKEN], spans)
    if not tokenizer.chat_template:
        tokens, learnt = opening + tokens, [False] * len(opening) + learnt
    # A position is scored if the token after it is one to learn.
    scored = np.array([*learnt[1:seqlen], False])
    if not scored.any():
        raise UnusableError("no reply begins within data.seqlen")
    return Example(np.array(tokens[:seqlen], np.int32), scored)


def _plain(tokenizer: PreTrainedTokenizerBase, messages: Messages) -> tuple[str, list[Span]]:
    """Turn after turn, as a model without a template is prompted. EOS ends a reply."""
    text, spans, joined = "", [], True
    for one in messages:
        if not (joined or text[-1:].isspace() or one["content"][:1].isspace()):
            text += "\n"
        start, joined = len(text), one["role"] == "assistant"
        text += one["content"]
        if joined:
            text += tokenizer.eos_token or "\n"
            spans.append((start, len(text)))
    return text, spans


def _templated(tokenizer: PreTrainedTokenizerBase, messages: Messages) -> tuple[str, list[Span]]:
    """The rendered text, and where each reply lies in it, with the token that ends its turn.

    A second rendering with stand-ins for the replies shows what the template puts around them.
    Rendering each beginning instead would fail on templates that treat the last turn differently.
    """
    text = _render(tokenizer, messages)
    replies = [one["content"] for one in messages if one["role"] == "assistant"]
    masked = [
        one | {"content": _STAND_IN} if one["role"] == "assistant" else one for one in messages
    ]
    frames = _render(tokenizer, masked).split(_STAND_IN)
    lost = UnusableError("their replies cannot be found in what the chat template makes of them")
    if len(frames) != len(replies) + 1:
        raise lost
    special = [*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()]
    spans, end = [], 0
    for reply, (before, after) in zip(replies, itertools.pairwise(frames), strict=True):
        start = end + len(commonprefix([before, text[end : end + len(before)]]))
        closing = _end_of_turn(after, frames[-1], special)
        kept = (one for one in (reply, reply.strip()) if text.startswith(one + after, start))
        if (found := next(kept, None)) is not None:
            end = start + len(found)
        elif not closing or (end := text.find(closing, start)) < 0:  # The template rewrote it.
            raise lost
        spans.append((start, end + len(closing)))
    return text, spans


def _end_of_turn(after: str, after_last: str, special: list[str]) -> str:
    """The special token that follows a reply, or else the text that follows every reply."""
    space = len(after) - len(after.lstrip())
    closing = commonprefix([after, after_last])
    ends = [space + len(one) for one in special if one.strip() and after.startswith(one, space)]
    return after[: max(ends)] if ends else closing


def _render(tokenizer: PreTrainedTokenizerBase, messages: Messages) -> str:
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False))
    except TemplateError as error:
        if [one["role"] for one in messages[:2]] != ["system", "user"]:
            raise UnusableError(f"the chat template refuses them ({first_line(error)})") from error
    # Some templates know no system role.
    system, user, *rest = messages
    return _render(
        tokenizer, [user | {"content": f"{system['content']}\n\n{user['content']}"}, *rest]
    )


def _tokenized(
    tokenizer: PreTrainedTokenizerBase, text: str, spans: list[Span]
) -> tuple[list[int], list[bool]]:
    """The tokens, and whether each holds a character of a span."""
    options = {"add_special_tokens": False, "verbose": False}
    if not getattr(tokenizer, "is_fast", False):  # It gives no offsets.
        cuts = itertools.pairwise([0, *itertools.chain(*spans), len(text)])
        parts = [tokenizer.encode(text[start:end], **options) for start, end in cuts]
        return list(itertools.chain(*parts)), [bool(i % 2) for i, p in enumerate(parts) for _ in p]
    encoded = tokenizer(text, return_offsets_mapping=True, **options)
    inside = np.zeros(len(text) + 1, bool)
    for start, end in spans:
        inside[start:end] = True
    # Some tokenizers leave spaces out of the offsets, so that a token of spaces alone has no width.
    learnt = [bool(inside[min(a, b - 1) : b].any()) for a, b in encoded["offset_mapping"]]
    return list(encoded["input_ids"]), learnt
