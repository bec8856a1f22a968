"""The texts that come with the pipeline: a set to score, and a mix to calibrate on.

The mix has written texts of many kinds, and the model's continuations of them.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count, cycle, islice
from pathlib import Path
from statistics import fmean

import numpy as np
from transformers import PreTrainedTokenizerBase

from stages.core.data import chat_template, corpus, tokenization
from stages.core.data.examples import Example
from stages.core.data.rendering import UnusableError

_WHOLE = 2**16  # more tokens than any of the texts has
Tokens = list[int]
# Takes openings and the round's number, and gives each opening with what the model adds to it.
Continue = Callable[[list[Tokens], int], list[Tokens]]
TEMPERATURE = 1.0  # so that the continuations are as varied as the model's own predictions
_SHORTEST = 32  # tokens; a shorter rest of a text is left out


def read(file: Path, tokenizer: PreTrainedTokenizerBase) -> dict[str, list[Example]]:
    """Returns each kind's texts, whole. A chat is in the model's template, with replies scored."""
    kinds, start = defaultdict(list), tokenization.bos_prefix(tokenizer)
    for line in file.read_text("utf-8").splitlines():
        row = json.loads(line)
        if messages := row.get("messages"):
            with suppress(UnusableError):  # Some templates refuse a system turn, or a tool's.
                tools = row.get("tools", ())
                chat = chat_template.encode(tokenizer, messages, _WHOLE, start, tools)
                kinds[row["kind"]].append(chat)
                continue
        text = row.get("text") or "\n\n".join(turn["content"] for turn in messages)
        kinds[row["kind"]].append(scored_whole(start + tokenization.encode_text(tokenizer, text)))
    return dict(kinds)


def scored_whole(tokens: list[int]) -> Example:
    """Returns the tokens as an example in which every position counts."""
    return Example(np.array(tokens, np.int32), np.ones(len(tokens), bool))


def draw_mix(
    kinds: dict[str, list[Example]],
    tokens: int,
    window: int,
    start: Tokens,
    continued: Continue | None,
) -> list[Example]:
    """Returns about so many tokens, in sequences of at most `window`, with every position scored.

    A kind's share is that of its texts among all. `start` opens each window within a text.
    Unless they are `continued`, there are no more tokens than the texts have.
    """
    by_kind = {kind: list(_windows(texts, window, start)) for kind, texts in kinds.items()}
    if continued:
        _extend(by_kind, kinds, tokens, window, continued)
    blended = corpus.blend([(sequences, len(sequences)) for sequences in by_kind.values()])
    return list(up_to(map(scored_whole, blended), tokens))


def up_to(examples: Iterable[Example], tokens: float) -> Iterator[Example]:
    """Yields the first examples, until they have so many tokens."""
    for example in examples:
        if tokens <= 0:
            return
        yield example
        tokens -= len(example.tokens)


def _length(sequences: list[Tokens]) -> int:
    return sum(map(len, sequences))


def _windows(texts: list[Example], window: int, start: Tokens) -> Iterator[Tokens]:
    for text in texts:
        rest = text.tokens.tolist()
        yield rest[:window]
        while len(rest := start + rest[window:]) >= _SHORTEST:
            yield rest[:window]


def _extend(
    by_kind: dict[str, list[Tokens]],
    kinds: dict[str, list[Example]],
    tokens: int,
    window: int,
    continued: Continue,
) -> None:
    """Adds continuations until each kind has its tokens. The model may end any of them early."""
    total = sum(map(len, kinds.values()))
    wanted = {kind: tokens * len(texts) / total for kind, texts in kinds.items()}
    openings = {k: cycle([_opening(text, window) for text in texts]) for k, texts in kinds.items()}
    lengths: dict[str, list[int]] = {kind: [] for kind in kinds}
    rounds = count()
    while sum(map(_length, by_kind.values())) < tokens:
        asked = []
        for kind, sequences in by_kind.items():
            lacking = math.ceil(
                (wanted[kind] - _length(sequences)) / fmean(lengths[kind] or [window])
            )
            asked += [(kind, opening) for opening in islice(openings[kind], max(0, lacking))]
        written = continued([opening for _, opening in asked], next(rounds))
        for (kind, _), sequence in zip(asked, written, strict=True):
            by_kind[kind].append(sequence)
            lengths[kind].append(len(sequence))


def _opening(text: Example, window: int) -> Tokens:
    """Returns a chat up to its first reply, or the first third of any other text."""
    length = int(np.argmax(text.scored)) + 1 if not text.scored[0] else len(text.tokens) // 3
    return list(text.tokens[: min(length, window // 2)].tolist())
