"""The `distill` objective: KL divergence from the teacher, with cross-entropy mixed in at will."""

from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedModel

from stages.core import heads, losses, models, supervision, vocabularies
from stages.core.batches import Batch
from stages.core.heads import Head
from stages.core.targets import Targets


@dataclass(frozen=True)
class Distillation:
    head: Head | None  # the student's, or None to take it from the model at each call
    teacher_head: Head
    targets: Targets
    temperature: float = 1.0
    ce_weight: float = 0.0

    def __call__(self, model: PreTrainedModel, batch: Batch) -> tuple[Tensor, int]:
        hidden, head = models.hidden_states(model, batch), self.head or heads.current(model)
        loss = _divergence(self.targets.of(batch), self.teacher_head, self.temperature)
        if self.ce_weight:
            loss = _mixed(loss, supervision.cross_entropy(batch), self.ce_weight)
        return losses.summed(hidden, head, loss, losses.chunk_size(head)), len(hidden)


def summed_kl(
    hidden: Tensor, head: Head, teacher_hidden: Tensor, teacher_head: Head, chunk: int
) -> Tensor:
    """KL(teacher ‖ student), summed over positions."""
    return losses.summed(hidden, head, _divergence(teacher_hidden, teacher_head, 1.0), chunk)


def _divergence(teacher_hidden: Tensor, teacher_head: Head, temperature: float) -> losses.ChunkLoss:
    """At the temperature, and times its square, as in Hinton et al., arXiv 1503.02531."""

    def kl(log_q: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        log_p = vocabularies.fitted(teacher_head(teacher_hidden[rows]), log_q.shape[-1])
        if temperature != 1:
            log_p, log_q = log_p.div_(temperature), log_q.div_(temperature).log_softmax(-1)
        log_p = log_p.log_softmax(-1)
        p = log_p.exp()
        # The derivative of KL(p ‖ q) by the logits of q is q - p.
        value, slope = log_p.sub_(log_q).mul_(p).sum(), log_q.exp_().sub_(p)
        return value * temperature**2, slope if temperature == 1 else slope.mul_(temperature)

    return kl


def _mixed(first: losses.ChunkLoss, second: losses.ChunkLoss, share: float) -> losses.ChunkLoss:
    def mixture(log_q: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        (value, slope), (other, other_slope) = first(log_q.clone(), rows), second(log_q, rows)
        return value.lerp(other, share), slope.lerp_(other_slope, share)

    return mixture
