"""The held-out conversations as a user's requests, each with the reply that is expected.

A request is a conversation up to its last reply. It has these fields:

- `messages` and `tools`, as a server would get them, and the same as the tokens of a `prompt`;
- the expected `reply` as a message, the text that the template has `written` for it, and the
  `length` of that in tokens, with any reasoning and its end.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from stages.core import paths
from stages.core.data import chat_template, rendering, spelling_out, tokenization
from stages.core.data.corpus import Row
from stages.core.data.rendering import Tools, UnusableError
from stages.core.data.turns import Message
from stages.core.pipeline import artifacts

Request = dict[str, Any]
_WHOLE = 2**16  # more tokens than a conversation of two short turns has


def write(folder: Path, tokenizer: PreTrainedTokenizerBase, test: Iterable[Row]) -> None:
    """Stores the requests among the `test` rows."""
    if asked := [request for row in test if (request := _of(tokenizer, row))]:
        artifacts.write_record(folder / paths.REQUESTS, requests=asked)


def read(folder: Path) -> list[Request]:
    """Returns what `write` stored, if anything."""
    file = folder / paths.REQUESTS
    return list(artifacts.read_record(file)["requests"]) if file.exists() else []


def written(tokenizer: PreTrainedTokenizerBase, tools: Tools, reply: Message) -> str | None:
    """Returns the text that a model learns for this reply, or None if the template refuses it."""
    messages = [{"role": "user", "content": "Hello"}, reply]
    try:
        example = chat_template.encode(tokenizer, messages, _WHOLE, [], tools)
    except UnusableError:
        return None
    return _text(tokenizer, _last_reply(example.tokens.tolist(), example.scored.tolist())[1])


def _of(tokenizer: PreTrainedTokenizerBase, row: Row) -> Request | None:
    """Returns None for a text, and for a conversation whose last reply has been cut."""
    if "messages" not in row or any("is cut" in remark for remark in row["remarks"]):
        return None
    messages, tools = rendering.with_system(tokenizer, row["messages"]), row.get("tools", [])
    last = max(
        n
        for n, turn in enumerate(messages)
        if turn["role"] == "assistant" and turn.get("weight", 1)
    )
    before, reply = messages[:last], messages[last]
    if not before:
        return None
    prompt, learnt = _last_reply(row["tokens"], row["scored"])
    if tokenizer.chat_template:
        fitted = spelling_out.fitted(tokenizer, before, tools, lambda _: None)
        prompt = tokenization.encode_text(tokenizer, rendering.render(tokenizer, *fitted, True))
    text = _text(tokenizer, learnt)
    if any(mark in reply["content"] for mark in tokenizer.all_special_tokens):
        reply = reply | {"content": text}  # The row may hold the marks that the template adds.
    asked = {"messages": before, "tools": tools, "prompt": prompt}
    return asked | {"reply": reply, "written": text, "length": len(learnt)}


def _last_reply(tokens: list[int], scored: list[bool]) -> tuple[list[int], list[int]]:
    """Returns the tokens before it, and its own."""
    counts = np.array(scored, bool)
    start = int(np.flatnonzero(np.diff(counts, prepend=False) & counts)[-1]) + 1
    return tokens[:start], tokens[start : counts.nonzero()[0][-1] + 2]


def _text(tokenizer: PreTrainedTokenizerBase, learnt: list[int]) -> str:
    """Returns a reply without what ends its turn, and with any other special tokens."""
    is_ended = learnt[-1] in tokenizer.added_tokens_decoder
    text = str(
        tokenizer.decode(learnt[: len(learnt) - is_ended], clean_up_tokenization_spaces=False)
    )
    return text if is_ended else text.removesuffix("".join(rendering.closings(tokenizer)[-1:]))
