"""Whether a model has a row for each token, and a teacher means the same by it."""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from typing import Any

from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedTokenizerBase

from stages.core.data import rendering
from stages.core.errors import UserError


def require_rows(
    key: str, rows: int, tokenizer: PreTrainedTokenizerBase, texts: Iterable[str]
) -> None:
    """Refuses the model named by `key` if the run needs a token beyond its embedding's `rows`.

    An added token that neither the template nor `texts` hold does no harm, and Gemma 3 has one.
    """
    missing = {token: number for token, number in tokenizer.get_vocab().items() if number >= rows}
    if not missing:
        return
    always = {tokenizer.bos_token, tokenizer.eos_token}
    ordinary = missing.keys() - tokenizer.get_added_vocab().keys()
    pattern = re.compile("|".join(map(re.escape, missing.keys() - ordinary)))
    matches = map(pattern.search, chain(_written_by_template(tokenizer), texts))
    needed = chain(
        sorted(missing.keys() & {*always, *ordinary}), (match[0] for match in matches if match)
    )
    for token in needed:
        raise UserError(
            f"the token {token!r} has the number {missing[token]}, but `{key}` has rows for only "
            f"{rows:,} tokens. Load it, call `model.resize_token_embeddings(len(tokenizer))`, "
            f"save it with its tokenizer, and set `{key}` to that copy."
        )


def _written_by_template(tokenizer: PreTrainedTokenizerBase) -> Iterable[str]:
    """Yields chats in the model's template, with each kind of turn that it takes."""
    function = {"name": "a", "description": "a", "parameters": {"type": "object", "properties": {}}}
    call = {"type": "function", "function": {"name": "a", "arguments": {}}}
    system, user, reply, result = (
        {"role": role, "content": "a"} for role in ("system", "user", "assistant", "tool")
    )
    with_tools = [user, reply | {"tool_calls": [call]}, result, reply | {"reasoning_content": "a"}]
    requests: list[tuple[list[Any], list[Any]]] = [([user], []), ([system, user, reply], [])]
    requests.append((with_tools, [{"type": "function", "function": function}]))
    for chat, tools in requests if tokenizer.chat_template else ():
        with suppress(rendering.UnusableError):
            yield rendering.render(tokenizer, chat, tools, to_answer=True)


def require_same(student: PreTrainedTokenizerBase, teacher: PreTrainedTokenizerBase) -> None:
    """Refuses a teacher whose tokens differ from the student's."""
    ours, theirs = (
        {number: token for token, number in tokenizer.get_vocab().items()}
        for tokenizer in (student, teacher)
    )
    if differing := sorted(n for n in ours | theirs if ours.get(n) != theirs.get(n)):
        first = differing[0]
        shown = [repr(tokens[first]) if first in tokens else "missing" for tokens in (theirs, ours)]
        raise UserError(
            f"teacher.model has another vocabulary than `model`: {len(differing):,} of "
            f"{len(ours | theirs):,} tokens differ. Token {first} is {shown[0]} in the teacher and "
            f"{shown[1]} in the student. Choose a teacher of the same family, or leave it empty."
        )


def resize_logits(teacher_logits: Tensor, size: int) -> Tensor:
    """Returns [positions, size] for a student with `size` logits. The surplus is padding.

    The student's own get no probability, which stays finite so that `p · log p` is 0.
    """
    missing = size - teacher_logits.shape[-1]
    return pad(teacher_logits, (0, missing), value=-1e30) if missing else teacher_logits
