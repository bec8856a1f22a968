"""Adapters for released functions that need torch."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.base.errors import UserError
from stages.core.model import blocks
from stages.core.model.heads import Head
from stages.core.quant.gptq import hessian
from stages.core.train import chunked_loss, objectives


class Feedback(hessian.LDL):
    """`LDL`, with its triangular factor under its released name."""

    def __init__(self, order: Tensor, mixing: Tensor, pivots: Tensor) -> None:
        super().__init__(order, mixing, pivots)

    @property
    def mixing(self) -> Tensor:
        """The unit upper triangular factor."""
        return self.upper


def feedback(moment: Tensor, damping: float, urgency: Tensor | None = None) -> Feedback:
    """Returns the LDL factors of `moment`."""
    factors = hessian.ldl(moment, damping, urgency)
    return Feedback(factors.order, factors.upper, factors.pivots)


@contextmanager
def grouped_decoding() -> Iterator[None]:
    """Does nothing: it changed only the speed, and generation now sets it for its own model."""
    yield


def checkpointable_blocks(model: PreTrainedModel, purpose: str) -> list[nn.Module]:
    """Returns the model's blocks. `purpose` ends the error if it has none."""
    if not (found := blocks.find_all(model)):
        raise UserError(f"{model.config.model_type} models have no blocks {purpose}")
    return list(found.values())


def summed_kl(
    hidden: Tensor, head: Head, teacher_hidden: Tensor, teacher_head: Head, chunk: int
) -> Tensor:
    """Returns KL(teacher ‖ student), summed over positions."""
    loss = objectives.kl_divergence(teacher_hidden, teacher_head, 1.0)
    return chunked_loss.summed(hidden, head, loss, chunk)
