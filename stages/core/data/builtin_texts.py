"""The texts that come with the pipeline, by their kind: one set to calibrate on, one to score."""

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from stages.core.data import chat_template, tokenization
from stages.core.data.examples import Example
from stages.core.data.rendering import UnusableError

_WHOLE = 2**16  # more tokens than any of the texts has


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
