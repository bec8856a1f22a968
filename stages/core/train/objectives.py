"""The per-token objectives: `sft` (cross-entropy) and `distill` (KL from a teacher)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from stages.core.data import batches, examples
from stages.core.data.batches import Batch
from stages.core.data.examples import Examples
from stages.core.model import devices, forward, fsdp, heads, vocabulary
from stages.core.model.heads import Head
from stages.core.model.ranks import Ranks
from stages.core.pipeline import artifacts
from stages.core.train import chunked_loss, memory, teacher_cache
from stages.core.train.learner import Learner
from stages.core.train.teacher_cache import HiddenStates


@dataclass(frozen=True)
class CrossEntropy:
    """The loss of `sft`, for examples that are `predicting`: a token follows each position."""

    head: Head | None  # the student's, or None to take it from the model at each call

    def __call__(self, model: PreTrainedModel, batch: Batch) -> tuple[Tensor, int]:
        hidden, head = forward.hidden_states(model, batch), self.head or heads.current(model)
        total = chunked_loss.summed(
            hidden, head, cross_entropy(batch), chunked_loss.chunk_size(head)
        )
        return total, len(hidden)


def cross_entropy(batch: Batch) -> chunked_loss.ChunkLoss:
    """Returns the loss on the batch's next tokens. A position with none adds nothing."""
    labels, known = batch.following.clamp(min=0)[:, None], (batch.following >= 0)[:, None]

    def loss(log_q: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        right = log_q.gather(1, labels[rows])
        slope = log_q.exp_().scatter_(1, labels[rows], torch.expm1(right))
        return -(right * known[rows]).sum(), slope.mul_(known[rows])

    return loss


@dataclass(frozen=True)
class Distillation:
    """The loss of `distill`: KL(teacher ‖ student), perhaps mixed with cross-entropy."""

    head: Head | None  # the student's, or None to take it from the model at each call
    teacher_head: Head
    targets: HiddenStates
    temperature: float = 1.0
    ce_weight: float = 0.0

    def __call__(self, model: PreTrainedModel, batch: Batch) -> tuple[Tensor, int]:
        hidden, head = forward.hidden_states(model, batch), self.head or heads.current(model)
        targets = self.targets.of(batch)
        if hidden.dtype == self.teacher_head.weight.dtype:  # The teacher has computed in it too.
            targets = targets.to(hidden.dtype)
        loss = kl_divergence(targets, self.teacher_head, self.temperature)
        if self.ce_weight:
            loss = _mixed(loss, cross_entropy(batch), self.ce_weight)
        return chunked_loss.summed(hidden, head, loss, chunked_loss.chunk_size(head)), len(hidden)


def kl_divergence(
    teacher_hidden: Tensor, teacher_head: Head, temperature: float
) -> chunked_loss.ChunkLoss:
    """Returns the KL at the temperature, times its square (Hinton et al., arXiv 1503.02531)."""

    def kl(log_q: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        log_p = vocabulary.resize_logits(teacher_head(teacher_hidden[rows]), log_q.shape[-1])
        if temperature != 1:
            log_p, log_q = log_p.div_(temperature), log_q.div_(temperature).log_softmax(-1)
        log_p = log_p.log_softmax(-1)
        p = log_p.exp()
        # The derivative of KL(p ‖ q) by the logits of q is q - p.
        value, slope = log_p.sub_(log_q).mul_(p).sum(), log_q.exp_().sub_(p)
        return value * temperature**2, slope if temperature == 1 else slope.mul_(temperature)

    return kl


def _mixed(
    first: chunked_loss.ChunkLoss, second: chunked_loss.ChunkLoss, share: float
) -> chunked_loss.ChunkLoss:
    def mixture(log_q: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        (value, slope), (other, other_slope) = first(log_q.clone(), rows), second(log_q, rows)
        return value.lerp(other, share), slope.lerp_(other_slope, share)

    return mixture


BatchLoss = Callable[[PreTrainedModel, batches.Batch], tuple[Tensor, int]]  # summed loss, tokens


@dataclass(frozen=True)
class TokenObjective:
    """The trainer's `Work`, for an objective that is a mean over tokens."""

    examples: Examples
    objective: BatchLoss
    skipped: int = 0  # the first so many examples are no items
    ranks_exchange: ClassVar[bool] = False

    def __len__(self) -> int:
        return len(self.examples) - self.skipped

    def longest(self) -> int:
        """Returns the most tokens in a sequence."""
        return teacher_cache.longest(self.examples)

    def losses(
        self, model: PreTrainedModel, indices: Sequence[int], size: int, ranks: Ranks
    ) -> Iterator[Tensor]:
        """Yields each microbatch's summed loss over the number of tokens in the whole batch."""
        tokens = max(1, sum(int(self.examples[self.skipped + i].scored.sum()) for i in indices))
        return (loss / tokens for loss, _ in self._sums(model, indices, size, ranks))

    @torch.no_grad()
    def scores(self, model: PreTrainedModel, size: int, ranks: Ranks) -> dict[str, float]:
        """Returns the mean loss per token, and for a cross-entropy its perplexity."""
        total, tokens = torch.zeros((), device=model.device), 0
        for loss, count in self._sums(model, range(len(self)), size, ranks):
            total, tokens = total + loss, tokens + count
        mean = float(ranks.all_reduce(total)) / int(ranks.all_reduce(torch.tensor(tokens)))
        if self.examples.predicting:
            return {"loss": mean, "perplexity": math.exp(min(mean, 700))}
        return {"loss": mean}

    def _sums(
        self, model: PreTrainedModel, indices: Sequence[int], size: int, ranks: Ranks
    ) -> Iterator[tuple[Tensor, int]]:
        chosen = [self.skipped + index for index in indices]
        share = batches.for_rank(
            self.examples, chosen, size, model.device, ranks.index, ranks.count
        )
        for batch, counts in share:
            loss, count = fsdp.run(model, self.objective, batch)
            yield loss * counts, count * counts


@dataclass(frozen=True)
class Data:
    """What a run learns from. With no teacher, it learns the data's own next tokens."""

    train: Examples
    validation: Examples
    teacher: Path | None  # the cache of its hidden states


def read_data(tokens: Path, teacher: Path) -> Data:
    """Opens the two artifacts. That of the teacher may be only a marker."""
    has_teacher = artifacts.read_manifest(teacher).get("enabled", True)
    train, validation = (examples.read(tokens, part) for part in ("train", "validation"))
    return Data(train, validation, teacher if has_teacher else None)


def least_bytes(model: PreTrainedModel, where: devices.Placement, data: Data) -> int:
    """Returns the memory that the objectives take for the longest sequence alone."""
    longest = max(map(teacher_cache.longest, (data.train, data.validation)))
    teacher = teacher_cache.head_bytes(data.teacher) if data.teacher else 0
    return memory.microbatch_bytes(model, where, longest) + teacher


def build(
    learner: Learner, data: Data, temperature: float = 1.0, ce_weight: float = 0.0
) -> list[TokenObjective]:
    """Returns the objective on the training part, and on the validation part."""
    model, device = learner.model, learner.model.device
    parts = {"train": data.train, "validation": data.validation}
    widened = device.type == "cpu"  # A GPU has less memory, and multiplies 16 bits into fp32.
    with torch.no_grad():
        checked = fsdp.run(model, heads.verified, batches.collate(data.train, [0], device), widened)
    changing = learner.ranks.sharded or model.get_output_embeddings().weight.requires_grad
    head = None if changing else checked
    if not data.teacher:
        return [
            TokenObjective(replace(part, predicting=True), CrossEntropy(head))
            for part in parts.values()
        ]
    teacher_head = teacher_cache.read_head(data.teacher, device, widened)
    stored = {name: teacher_cache.read(data.teacher, name, part) for name, part in parts.items()}
    return [
        TokenObjective(part, Distillation(head, teacher_head, stored[name], temperature, ce_weight))
        for name, part in parts.items()
    ]
