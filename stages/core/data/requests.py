"""The held-out conversations as a user's requests, each with the reply that is expected."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from stages.core import paths
from stages.core.data import rendering, spelling_out, tokenization
from stages.core.data.corpus import Row
from stages.core.data.turns import Message
from stages.core.pipeline import artifacts

_SHORT = 16  # tokens in the median reply, up to which a right one is the expected one to the letter


@dataclass(frozen=True)
class Request:
    """A conversation up to its last reply."""

    asked: str  # the turn before that
    prompt: list[int]
    expected: str
    length: int  # the tokens of the reply, with any reasoning and its end
    messages: list[Message]  # before the reply
    tools: list[dict[str, Any]]
    reply: Message
    written: str  # the reply as the template writes it, without the token that ends it


def write(
    folder: Path, tokenizer: PreTrainedTokenizerBase, test: Iterable[Row], train: Iterable[Row]
) -> None:
    """Stores the requests among the `test` rows, and what kind of task they are."""
    asked = [request for row in test if (request := _of(tokenizer, row))]
    if not asked:
        return
    replies = Counter(request.expected for request in asked)
    taught = {final(_reply(row)["content"]) for row in train if "messages" in row} & replies.keys()
    task: dict[str, Any] = {"count": len(asked)}
    task["are_short"] = median(request.length for request in asked) <= _SHORT
    if 2 * sum(replies[reply] for reply in taught) >= len(asked):  # They are a few labels.
        task["commonest_share"] = round(max(replies.values()) / len(asked), 6)
    artifacts.write_record(folder / paths.REQUESTS, task=task, requests=list(map(asdict, asked)))


def read(folder: Path) -> tuple[list[Request], dict[str, Any]]:
    """Returns what `write` stored, if anything."""
    if not (folder / paths.REQUESTS).exists():
        return [], {}
    stored = artifacts.read_record(folder / paths.REQUESTS)
    return [Request(**fields) for fields in stored["requests"]], stored["task"]


def final(reply: str) -> str:
    """Returns a reply without its reasoning, and without the white space around it."""
    return reply.rpartition(spelling_out.END_OF_THOUGHT)[2].strip()


def _reply(row: Row) -> dict[str, Any]:
    learnt = (
        t for t in reversed(row["messages"]) if t["role"] == "assistant" and t.get("weight") != 0
    )
    return dict(next(learnt))


def _of(tokenizer: PreTrainedTokenizerBase, row: Row) -> Request | None:
    """Returns None for a text, and for a conversation whose last reply has been cut."""
    if "messages" not in row or any("is cut" in remark for remark in row["remarks"]):
        return None
    messages, reply = rendering.with_system(tokenizer, row["messages"]), _reply(row)
    before = messages[: len(messages) - 1 - messages[::-1].index(reply)]
    if not before:
        return None
    scored = np.array(row["scored"], bool)
    start = int(np.flatnonzero(np.diff(scored, prepend=False) & scored)[-1]) + 1
    prompt, learnt = row["tokens"][:start], row["tokens"][start : scored.nonzero()[0][-1] + 2]
    if tokenizer.chat_template:
        fitted = spelling_out.fitted(tokenizer, before, row.get("tools", ()), lambda _: None)
        prompt = tokenization.encode_text(tokenizer, rendering.render(tokenizer, *fitted, True))
    expected = reply["content"]
    if "tool_calls" in reply or any(mark in expected for mark in tokenizer.all_special_tokens):
        expected = tokenizer.decode(learnt, skip_special_tokens=True)
    is_ended = not tokenizer.decode(learnt[-1:], skip_special_tokens=True)
    written = tokenizer.decode(learnt[: len(learnt) - is_ended], clean_up_tokenization_spaces=False)
    tools = list(row.get("tools", ()))
    return Request(
        before[-1]["content"], prompt, final(expected), len(learnt), before, tools, reply, written
    )
