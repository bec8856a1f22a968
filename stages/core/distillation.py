"""The `distill` objective: KL divergence from the teacher."""

from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedModel

from stages.core import losses, models
from stages.core.batches import Batch
from stages.core.heads import Head
from stages.core.targets import Targets


@dataclass(frozen=True)
class Distillation:
    head: Head  # the student's, which is frozen
    teacher_head: Head
    targets: Targets

    def __call__(self, model: PreTrainedModel, batch: Batch) -> tuple[Tensor, int]:
        hidden = models.hidden_states(model, batch)
        chunk = losses.chunk_size(self.head)
        loss = summed_kl(hidden, self.head, self.targets.of(batch), self.teacher_head, chunk)
        return loss, len(hidden)


def summed_kl(
    hidden: Tensor, head: Head, teacher_hidden: Tensor, teacher_head: Head, chunk: int
) -> Tensor:
    """KL(teacher ‖ student), summed over positions."""

    def kl(log_q: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        log_p = teacher_head(teacher_hidden[rows]).log_softmax(-1)
        p = log_p.exp()
        # The derivative of KL(p ‖ q) by the logits of q is q - p.
        return log_p.sub_(log_q).mul_(p).sum(), log_q.exp_().sub_(p)

    return losses.summed(hidden, head, kl, chunk)
