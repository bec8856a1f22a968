"""The contrastive objective: InfoNCE on cosines, with negatives from the whole global batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from stages.core.data import batches
from stages.core.data.examples import Examples
from stages.core.embedding.prompt_tokens import NO_NEGATIVE
from stages.core.model import forward, fsdp
from stages.core.model.ranks import Ranks
from stages.core.train import teacher_cache

Share = list[tuple[batches.Batch, bool]]  # a rank's microbatches, and whether each counts
_CPU_GROUP = 12  # sentences of like length: on a CPU, padding costs more than further passes do


@dataclass(frozen=True)
class InfoNCE:
    """A task for the trainer. Its items are triplets, and a microbatch is so many sentences."""

    sentences: Examples
    rows: NDArray[np.int64]  # [triplets, 3]: the numbers of anchor, positive and negative
    temperature: float
    batch_size: int  # of validation, since the loss grows with it
    watch: Callable[[PreTrainedModel], dict[str, float]] | None = None  # more scores to log
    ranks_exchange: ClassVar[bool] = True

    def __len__(self) -> int:
        return len(self.rows)

    def longest(self) -> int:
        """Returns the most tokens in a sentence."""
        return teacher_cache.longest(self.sentences)

    def losses(
        self, model: PreTrainedModel, indices: Sequence[int], size: int, ranks: Ranks
    ) -> Iterator[Tensor]:
        """Yields parts of the mean loss, by gradient caching (Gao et al., arXiv 2101.06983).

        With several microbatches, a first pass without a graph gives the loss and its gradient on
        each embedding. A second one, with the same dropout, carries that into the model a
        microbatch at a time.
        """
        rows = self.rows[list(indices)]
        share = self._dealt(model, rows, size, ranks)
        fits = len(share) == 1
        if fits and model.device.type == "cpu" and not ranks.sharded:
            share = self._dealt(model, rows, _CPU_GROUP, ranks)
        seeds = torch.randint(2**62, (len(share),)).tolist()

        def embed(number: int) -> Tensor:
            torch.manual_seed(seeds[number])
            return fsdp.run(model, forward.hidden_states, share[number][0]).float()

        with _dropout_in_adapters(model):
            if fits:
                vectors = [embed(number) for number in range(len(share))]
                yield self._rank_loss(vectors, share, rows, ranks) / len(rows)
                return
            with torch.no_grad():
                cached = [embed(number).requires_grad_() for number in range(len(share))]
            loss = self._rank_loss(cached, share, rows, ranks) / len(rows)
            for number, gradient in enumerate(torch.autograd.grad(loss, cached)):
                carrier = (embed(number) * gradient).sum()
                yield carrier - carrier.detach() + loss.detach() / len(share)

    @torch.no_grad()
    def scores(self, model: PreTrainedModel, size: int, ranks: Ranks) -> dict[str, float]:
        """Returns the mean loss of all triplets, and the scores of `watch`."""
        total = torch.zeros((), device=model.device)
        for rows in np.split(self.rows, range(self.batch_size, len(self), self.batch_size)):
            share = self._dealt(model, rows, size, ranks)
            vectors = [fsdp.run(model, forward.hidden_states, batch).float() for batch, _ in share]
            total += self._rank_loss(vectors, share, rows, ranks)
        watched = fsdp.run(model, self.watch) if self.watch else {}
        return {"loss": float(ranks.all_reduce(total)) / len(self), **watched}

    def _dealt(
        self, model: PreTrainedModel, rows: NDArray[np.int64], size: int, ranks: Ranks
    ) -> Share:
        numbers = np.unique(rows[rows != NO_NEGATIVE]).tolist()
        return list(
            batches.for_rank(self.sentences, numbers, size, model.device, ranks.index, ranks.count)
        )

    def _rank_loss(
        self, vectors: list[Tensor], share: Share, rows: NDArray[np.int64], ranks: Ranks
    ) -> Tensor:
        """Summed over this rank's anchors, each against the sentences of all ranks."""
        numbers, device = np.unique(rows[rows != NO_NEGATIVE]), vectors[0].device

        def places(wanted: Any) -> Tensor:
            return batches.to_device(np.searchsorted(numbers, wanted), device)

        local = torch.cat([part * counts for part, (_, counts) in zip(vectors, share, strict=True)])
        slots = places([number for batch, _ in share for number in batch.indices])
        everyone = _Gathered.apply(
            local.new_zeros(len(numbers), local.shape[1]).index_add(0, slots, local), ranks
        )
        unit = functional.normalize(everyone, dim=1)

        mine = rows[ranks.index :: ranks.count]
        candidates = np.setdiff1d(rows[:, 1:], [NO_NEGATIVE])
        logits = unit[places(mine[:, 0])] @ unit[places(candidates)].T / self.temperature
        # The anchor itself is no negative, nor is a positive that it has in another row.
        is_positive = rows[:, 1, None] == candidates
        false_negatives = (mine[:, :1] == rows[:, 0]) @ is_positive | (mine[:, :1] == candidates)
        false_negatives &= mine[:, 1:2] != candidates
        logits = logits.masked_fill(batches.to_device(false_negatives, device), -torch.inf)
        right = batches.to_device(np.searchsorted(candidates, mine[:, 1]), device)
        return functional.cross_entropy(logits, right, reduction="sum")


class _Gathered(torch.autograd.Function):
    """Each rank fills its own rows and leaves the rest 0. Gradients return from every rank."""

    @staticmethod
    def forward(context: Any, rows: Tensor, ranks: Ranks) -> Tensor:
        context.ranks = ranks
        return ranks.all_reduce(rows.clone())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.ranks.all_reduce(gradient.contiguous().clone()), None


@contextmanager
def _dropout_in_adapters(model: nn.Module) -> Iterator[None]:
    layers = [layer for name, layer in model.named_modules() if name.endswith("lora_dropout")]
    try:
        for layer in layers:
            layer.train()
        yield
    finally:
        for layer in layers:
            layer.eval()
