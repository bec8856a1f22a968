"""Turns a conversation into one example, in which only the assistant's tokens are scored."""

import itertools

import numpy as np
from transformers import PreTrainedTokenizerBase

from stages.core.data import rendering, reply_spans, spelling_out, tokenization
from stages.core.data.examples import Example
from stages.core.data.rendering import Tools, UnusableError
from stages.core.data.reply_spans import Span
from stages.core.data.spelling_out import END_OF_THOUGHT
from stages.core.data.turns import Message, Note

Messages = list[Message]
_LONGEST_TOKEN = 128  # characters; text beyond `seqlen` of these is not tokenized
# The tags around a thought, and what hides each from a template in as many characters.
_DISGUISES = {"<think>": "\ue002" * len("<think>"), END_OF_THOUGHT: "\ue003" * len(END_OF_THOUGHT)}


def encode(
    tokenizer: PreTrainedTokenizerBase,
    messages: Messages,
    seqlen: int,
    opening: list[int],
    tools: Tools = (),
    note: Note = lambda _: None,
) -> Example:
    """Returns the conversation's tokens, with the replies scored, or raises `UnusableError`.

    `opening` goes first if there is no template to open the text. `note` is told of whatever is
    changed or lost.
    """
    messages = rendering.with_system(tokenizer, messages) if messages else messages
    wanted = [index for index, turn in enumerate(messages) if _is_learnt(turn)]
    if not any(_parts(messages[index]) for index in wanted):
        raise UnusableError("they have no reply")
    messages = _without_marks(tokenizer, messages[: wanted[-1] + 1])
    messages, tools = spelling_out.fitted(tokenizer, messages, tools, note)
    if tokenizer.chat_template:
        text, spans = _templated(tokenizer, messages, tools, note)
    else:
        text, spans = _plain(tokenizer, messages)
    replies = (turn for turn in messages if turn["role"] == "assistant")
    spans = [span for span, turn in zip(spans, replies, strict=True) if _is_learnt(turn)]
    tokens, learnt = _tokenized(tokenizer, text[: seqlen * _LONGEST_TOKEN], spans)
    if not tokenizer.chat_template:
        tokens, learnt = opening + tokens, [False] * len(opening) + learnt
    # A position is scored if the token after it is one to learn.
    scored = np.array([*learnt[1:seqlen], False])
    if not scored.any():
        raise UnusableError("no reply begins within data.seqlen")
    if any(learnt[seqlen:]):
        note("a reply goes on beyond data.seqlen, and is cut there")
    return Example(np.array(tokens[:seqlen], np.int32), scored)


def _is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _parts(reply: Message) -> list[str]:
    """Returns a reply's reasoning, its answer, and the names of the tools that it calls."""
    names = [call["function"]["name"] for call in reply.get("tool_calls", ())]
    content = reply["content"].replace("<think>", "").split(END_OF_THOUGHT)
    return [
        part.strip()
        for part in (reply.get("reasoning_content", ""), *content, *names)
        if part.strip()
    ]


def _without_marks(tokenizer: PreTrainedTokenizerBase, messages: Messages) -> Messages:
    """Rows often hold the special tokens that the template is about to add."""
    ends = {closing.strip() for closing in rendering.closings(tokenizer)}
    last = [tokenizer.eos_token, *ends.intersection(rendering.special_tokens(tokenizer))]
    bare = (
        tokenization.without_marks(turn["content"], [tokenizer.bos_token], last)
        for turn in messages
    )
    return [turn | {"content": content} for turn, content in zip(messages, bare, strict=True)]


def _templated(
    tokenizer: PreTrainedTokenizerBase, messages: Messages, tools: Tools, note: Note
) -> tuple[str, list[Span]]:
    """Templates drop past turns' reasoning. The last is being written, so it keeps its own."""

    def is_whole(reply: Message, span: Span) -> bool:
        return all(part in text[slice(*span)] for part in _parts(reply))

    text, spans = reply_spans.find(tokenizer, messages, tools)
    last = spelling_out.thought_as_text(messages[-1])
    if END_OF_THOUGHT in last["content"] and not is_whole(messages[-1], spans[-1]):
        note("the chat template cuts the reasoning out of replies, so the last one's is put back")
        for tag, disguise in _DISGUISES.items():
            last["content"] = last["content"].replace(tag, disguise)
        text, spans = reply_spans.find(tokenizer, [*messages[:-1], last], tools)
        for tag, disguise in _DISGUISES.items():
            text = text.replace(disguise, tag)
    replies = (turn for turn in messages if turn["role"] == "assistant")
    if not all(is_whole(*pair) for pair in zip(replies, spans, strict=True) if _is_learnt(pair[0])):
        note(
            "the chat template leaves out part of a reply, such as an earlier turn's reasoning, "
            "which is then not learnt; to learn it, add a row that ends with that reply"
        )
    return text, spans


def _plain(tokenizer: PreTrainedTokenizerBase, messages: Messages) -> tuple[str, list[Span]]:
    """Turn after turn, as a model without a template is prompted. EOS ends a reply."""
    text, spans, joined = "", [], True
    for turn in messages:
        start = len(text)  # A served prompt ends here, so the model has to write the line break.
        if not (joined or text[-1:].isspace() or turn["content"][:1].isspace()):
            text += "\n"
        joined = turn["role"] == "assistant"
        text += turn["content"]
        if joined:
            text += tokenizer.eos_token or "\n"
            spans.append((start, len(text)))
    return text, spans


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
    before = np.concatenate([[0], inside.cumsum()])  # characters of spans before each place
    starts, ends = np.array(encoded["offset_mapping"], int).reshape(-1, 2).T
    # Some tokenizers leave spaces out of the offsets, so that a token of spaces alone has no width.
    learnt = before[ends] > before[np.minimum(starts, ends - 1).clip(0)]
    return list(encoded["input_ids"]), learnt.tolist()
