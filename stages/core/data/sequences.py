"""Tokenizes the corpus's rows, each once, and packs them into examples."""

import itertools
import re
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
from transformers import PreTrainedTokenizerBase

from stages.core.data import chat_template, tokenization
from stages.core.data.corpus import Row
from stages.core.data.examples import Example
from stages.core.data.tokenization import encode_text

_PIECE_CHARS = 2**20  # A tokenizer takes hundreds of bytes for each.
Piece = tuple[str, bool]  # some of the text, and whether it is scored
_CHARACTERS, _PIECES = 600, 12  # of a piece, and of an example


def tokenized(tokenizer: PreTrainedTokenizerBase, seqlen: int, row: Row) -> Row:
    """Returns the row with its `tokens`, or raises `UnusableError`.

    Any row but text is one sequence, and also gets `scored`. A conversation gets its `remarks`.
    """
    if "text" in row:
        return row | {"tokens": np.array(_of_text(tokenizer, row), np.int32)}
    start = tokenization.bos_prefix(tokenizer)
    if "messages" in row:
        remarks: list[str] = []
        tools = row.get("tools", ())
        chat = chat_template.encode(
            tokenizer, row["messages"], seqlen, start, tools, remarks.append
        )
        return row | {"tokens": chat.tokens, "scored": chat.scored, "remarks": remarks}
    if "prose" in row:
        tokens = (start + encode_text(tokenizer, row["prose"]))[:seqlen]
        scored = np.ones(len(tokens), bool)
    else:
        prompt = tokenization.encode_prompt(tokenizer, row["prompt"])
        tokens = (prompt + encode_text(tokenizer, row["completion"]))[:seqlen]
        # The last position of the prompt predicts the first token of the completion.
        scored = np.zeros(len(tokens), bool)
        scored[len(prompt) - 1 : max(len(prompt), len(tokens) - 1)] = True
    return row | {"tokens": np.array(tokens, np.int32), "scored": scored}


def packed(rows: Iterable[Row], seqlen: int, start: list[int]) -> Iterator[Example]:
    """Yields tokenized rows as examples. Text is cut into windows, each opened by `start`.

    The last window may be shorter.
    """
    window: list[int] = []
    for row in rows:
        if "text" not in row:
            yield Example(np.array(row["tokens"], np.int32), np.array(row["scored"], bool))
            continue
        for token in row["tokens"]:
            if not window and [token] != start:  # The text may bring its own.
                window += start
            window.append(token)
            if len(window) == seqlen:
                yield Example(np.array(window, np.int32), np.ones(seqlen, bool))
                window = []
    if len(window) > 1:
        yield Example(np.array(window, np.int32), np.ones(len(window), bool))


def _of_text(tokenizer: PreTrainedTokenizerBase, row: Row) -> list[int]:
    """Returns the tokens of a passage. One that `ends` a document ends in EOS."""
    text = row["text"]
    if row.get("ends"):
        opens = tokenization.bos_prefix(tokenizer) or tokenizer.bos_token == tokenizer.eos_token
        first, last = [tokenizer.bos_token] * bool(opens), [tokenizer.eos_token]
        text = tokenization.without_marks(text, first, last) + (tokenizer.eos_token or "\n")
    pieces = (encode_text(tokenizer, piece) for piece in tokenization.cut(text, _PIECE_CHARS))
    return tokenization.without_doubled_marks(tokenizer, list(chain.from_iterable(pieces)))


def preview(tokenizer: PreTrainedTokenizerBase, example: Example) -> list[Piece]:
    """Returns the example's text in runs. A token is scored if the prediction of it counts."""
    tokens, scored = example.tokens.tolist(), [False, *example.scored[:-1].tolist()]
    runs, end, before = [], 0, ""
    for counts, run in itertools.islice(itertools.groupby(scored), _PIECES):
        end += len(list(run))
        # Decoded alone, a run could lose its first space.
        upto = str(tokenizer.decode(tokens[:end], clean_up_tokenization_spaces=False)).rstrip(
            "\ufffd"
        )
        text, before, half = upto[len(before) :], upto, _CHARACTERS // 2
        runs.append(
            (f"{text[:half]} … {text[-half:]}" if len(text) > _CHARACTERS else text, counts)
        )
    return runs + [(" …", False)] * (end < len(tokens))


def for_terminal(runs: list[Piece]) -> str:
    """Returns the pieces with brackets around the scored ones, and control characters spelled."""
    text = "".join(f"⟦{piece}⟧" if counts else piece for piece, counts in runs)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
