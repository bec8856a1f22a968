"""From text to tokens."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from stages.core.data import chat_template, rendering, tokenizer_files
from stages.core.data.cells import Note
from stages.core.data.examples import Example
from stages.core.data.rendering import UnusableError
from stages.core.data.settings import Chat
from stages.core.errors import UserError


def load_tokenizer(folder: Path, chat: Chat | None = None) -> PreTrainedTokenizerBase:
    """Returns the checkpoint's tokenizer, set to render as `chat` says, or refuses the folder."""
    return rendering.configure(tokenizer_files.load(folder), chat or Chat())


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Returns the tokens of `text`, without special ones around it."""
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def encode_prompt(tokenizer: PreTrainedTokenizerBase, prompt: str) -> list[int]:
    """Returns the tokens before an answer: a user's turn, if there is a chat template."""
    if not tokenizer.chat_template:
        start = bos_prefix(tokenizer)
        return start + _single(tokenizer, encode_text(tokenizer, prompt), start)
    try:
        text = rendering.render(tokenizer, [{"role": "user", "content": prompt}], to_answer=True)
    except UnusableError as reason:
        raise UserError(
            f"prompts cannot be put to the model, since {reason}. "
            "Check chat.options, or mend the model's chat_template.jinja."
        ) from reason
    return encode_text(tokenizer, text)


def encode_rows(
    tokenizer: PreTrainedTokenizerBase,
    rows: Iterable[dict[str, Any]],
    seqlen: int,
    note: Note = lambda _: None,
) -> Iterator[Example]:
    """Yields the corpus's rows as examples. Text is packed; any other row is one sequence."""
    start = bos_prefix(tokenizer)
    room = seqlen - len(start)
    waiting: list[int] = []
    for row in rows:
        if "text" in row:
            waiting += _of_text(tokenizer, row)
            while len(waiting) >= room:
                own = start[: len(start) * (waiting[:1] != start)]  # The text may bring its own.
                if len(window := own + waiting[: seqlen - len(own)]) < seqlen:
                    break
                yield Example(np.array(window, np.int32), np.ones(seqlen, bool))
                del waiting[: seqlen - len(own)]
        elif "messages" in row:
            tools = row.get("tools", ())
            yield chat_template.encode(tokenizer, row["messages"], seqlen, start, tools, note)
        elif "prose" in row:
            tokens = (start + encode_text(tokenizer, row["prose"]))[:seqlen]
            yield Example(np.array(tokens, np.int32), np.ones(len(tokens), bool))
        else:
            prompt = encode_prompt(tokenizer, row["prompt"])
            tokens = (prompt + encode_text(tokenizer, row["completion"]))[:seqlen]
            # The last position of the prompt predicts the first token of the completion.
            scored = np.zeros(len(tokens), bool)
            scored[len(prompt) - 1 : max(len(prompt), len(tokens) - 1)] = True
            yield Example(np.array(tokens, np.int32), scored)


def _of_text(tokenizer: PreTrainedTokenizerBase, row: dict[str, Any]) -> list[int]:
    """Returns the tokens of a passage. One that `ends` a document ends in EOS."""
    if not row.get("ends"):
        return _single(tokenizer, encode_text(tokenizer, row["text"]), [])
    opens = bos_prefix(tokenizer) or tokenizer.bos_token == tokenizer.eos_token
    text = rendering.without_marks(
        row["text"], [tokenizer.bos_token] * bool(opens), [tokenizer.eos_token]
    )
    return _single(tokenizer, encode_text(tokenizer, text + (tokenizer.eos_token or "\n")), [])


def _single(tokenizer: PreTrainedTokenizerBase, tokens: list[int], before: list[int]) -> list[int]:
    """Returns `tokens` without any BOS or EOS that repeats the token before it."""
    marks = {tokenizer.bos_token_id, tokenizer.eos_token_id}
    pairs = zip([*(before[-1:] or [-1]), *tokens], tokens, strict=False)
    return [token for earlier, token in pairs if token != earlier or token not in marks]


def measure(tokenizer: PreTrainedTokenizerBase, seqlen: int, row: dict[str, Any]) -> int | str:
    """Returns the number of tokens that a source's row counts for, or why it is of no use."""
    if "text" in row:
        return len(_of_text(tokenizer, row))
    try:
        next(encode_rows(tokenizer, [row], seqlen))
    except UnusableError as reason:
        return str(reason)
    return seqlen


def bos_prefix(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns the BOS token in a list if the model expects one before plain text, else []."""
    first = tokenizer.encode("a")[0]
    return [first] if first == tokenizer.bos_token_id else []
