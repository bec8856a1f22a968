"""From text to tokens."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from stages.core.base import pins
from stages.core.base.errors import UserError, UserText, first_line, needs_remote_code
from stages.core.data import chat_template
from stages.core.data.examples import Example


def load_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    """Returns the checkpoint's tokenizer, or refuses a folder that has none."""
    advice: UserText = "Save it beside the model with `tokenizer.save_pretrained`."
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=pins.may_run_code())
    except (OSError, ValueError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise needs_remote_code("tokenizer") from error
        raise UserError(f"no tokenizer in {folder} ({first_line(error)}). {advice}") from error
    # Given no files, Transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"no tokenizer in {folder}. {advice}")
    return tokenizer


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Returns the tokens of `text`, without special ones around it."""
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def encode_prompt(tokenizer: PreTrainedTokenizerBase, prompt: str) -> list[int]:
    """Returns the tokens before an answer: a user's turn, if there is a chat template."""
    if not tokenizer.chat_template:
        return bos_prefix(tokenizer) + encode_text(tokenizer, prompt)
    chat = [{"role": "user", "content": prompt}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return encode_text(tokenizer, text)


def encode_rows(
    tokenizer: PreTrainedTokenizerBase, rows: Iterable[dict[str, Any]], seqlen: int
) -> Iterator[Example]:
    """Yields the corpus's rows as examples. Text is packed; any other row is one sequence."""
    start = bos_prefix(tokenizer)
    room = seqlen - len(start)
    waiting: list[int] = []
    for row in rows:
        if "text" in row:
            waiting += encode_text(tokenizer, row["text"])
            while len(waiting) >= room:
                yield Example(np.array(start + waiting[:room], np.int32), np.ones(seqlen, bool))
                del waiting[:room]
        elif "messages" in row:
            yield chat_template.encode(tokenizer, row["messages"], seqlen, start)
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


def measure(tokenizer: PreTrainedTokenizerBase, seqlen: int, row: dict[str, Any]) -> int | str:
    """Returns the number of tokens that a source's row counts for, or why it is of no use."""
    if "text" in row:
        return len(encode_text(tokenizer, row["text"]))
    try:
        chat_template.encode(tokenizer, row["messages"], seqlen, bos_prefix(tokenizer))
    except chat_template.UnusableError as reason:
        return str(reason)
    return seqlen


def bos_prefix(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns the BOS token in a list if the model expects one before plain text, else []."""
    first = tokenizer.encode("a")[0]
    return [first] if first == tokenizer.bos_token_id else []
