"""Compares two models that each give a whole sequence's logits at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from stages.core.data.batches import Batch
from stages.core.data.examples import Examples
from stages.core.evaluation import fidelity

Logits = Callable[[Tensor], Tensor]  # tokens [1, length] to logits [length, vocabulary]


@dataclass(frozen=True)
class Scores:
    kl: float
    top1: float
    perplexity: float
    kl_by_position: list[float]


def compare(model: Logits, original: Logits, examples: Examples) -> Scores:
    """Returns how well `model` agrees with `original`."""
    current: dict[int, Tensor] = {}

    def reference(batch: Batch, rows: slice) -> Tensor:
        if (index := batch.indices[0]) not in current:
            current.clear()
            current[index] = original(batch.tokens)
        return current[index][batch.scored[rows]]

    chunks = fidelity.of_chunks(lambda tokens, size: model(tokens).split(size))
    compared = fidelity.compare(chunks, {"": reference}, examples)
    kl, top1 = compared.kl[""], float(compared.top1[""].mean())
    return Scores(float(kl.mean()), top1, math.exp(compared.loss.nanmean()), kl.tolist())
