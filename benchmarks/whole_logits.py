"""Compares two models that each give a whole sequence's logits at once."""

from collections.abc import Callable

from torch import Tensor

from stages.core.data import batches
from stages.core.data.examples import Examples
from stages.core.scoring import fidelity
from stages.core.scoring.fidelity import Fidelity, Teacher

Logits = Callable[[Tensor], Tensor]  # tokens [1, length] to logits [length, vocabulary]


def compare(
    model: Logits, original: Logits, examples: Examples, teacher: Teacher | None = None
) -> Fidelity:
    """Returns how well `model` agrees with `original`. Each gives a whole sequence's logits."""
    current: dict[int, Tensor] = {}

    def reference(batch: batches.Batch, rows: slice) -> Tensor:
        if (index := batch.indices[0]) not in current:
            current.clear()
            current[index] = original(batch.tokens)
        return current[index][batch.scored[rows]]

    return fidelity.compare(
        lambda tokens, size: model(tokens).split(size), reference, examples, teacher
    )
