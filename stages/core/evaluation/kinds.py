"""The built-in test text: a few pieces of each kind of text, and one long document."""

import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from stages.core.data import builtin_texts, examples
from stages.core.data.examples import Example, Examples
from stages.core.pipeline import artifacts

PART = "kinds"
_LONG = "long"
_SCORED = 256  # positions of a piece, at most
_LONG_SCORED, _LONG_LEAST = 512, 2048


def write(
    folder: Path, texts: Path, tokenizer: PreTrainedTokenizerBase, window: int, context: int | None
) -> None:
    """Stores the tokens. The long text is scored at its end, beyond any calibration `window`."""
    kinds, pieces = [], []
    for kind, whole in builtin_texts.read(texts, tokenizer).items():
        for text in whole:
            length = int(np.flatnonzero(text.scored)[:_SCORED][-1]) + 1
            if kind == _LONG:
                length = max(_LONG_LEAST, 2 * window)
            length = min(length, context or length)
            piece = Example(text.tokens[:length], text.scored[:length].copy())
            if kind == _LONG:
                piece.scored[: max(len(piece.tokens) - _LONG_SCORED, len(piece.tokens) // 2)] = (
                    False
                )
            if piece.scored.any():  # A short context may end before a chat's first reply.
                kinds.append(kind)
                pieces.append(piece)
    artifacts.write_manifest(folder, parts=examples.write(folder, {PART: pieces}), kinds=kinds)


def nearest(names: list[str], pieces: Examples, test: Examples) -> str:
    """Returns the kind whose tokens are most like the scored ones of the test data."""

    def counted(texts: Iterable[Example]) -> Counter[int]:
        return Counter(t for text in texts for t in text.tokens[1:][text.scored[:-1]].tolist())

    wanted, named = counted(test), list(zip(names, pieces, strict=True))
    counts = {kind: counted(piece for name, piece in named if name == kind) for kind in names}
    kinds_with = Counter(token for tokens in counts.values() for token in tokens)

    def likeness(kind: str) -> float:
        """A token says the more, the fewer kinds have it."""
        shared = sum(math.log1p(wanted[token]) / kinds_with[token] for token in counts[kind])
        return shared / math.sqrt(len(counts[kind]) or 1)

    return max((kind for kind in counts if kind != _LONG), key=likeness)


def metrics(names: list[str], pieces: Examples, kl_by_position: list[float]) -> dict[str, Any]:
    """Returns the KL on each kind, the highest of those, and the 99th percentile of all."""
    kinds = np.repeat(names, np.diff(pieces.scored_offsets()))
    kl = np.array(kl_by_position)
    by_kind = {kind: float(kl[kinds == kind].mean()) for kind in dict.fromkeys(kinds.tolist())}
    return {
        "kl_by_kind": by_kind,
        "worst_kl": max(by_kind.values()),
        "kl_p99": float(np.percentile(kl, 99)),
    }
