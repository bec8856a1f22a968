"""Compares two models' next-token distributions on held-out examples."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from stages.core.data import batches
from stages.core.data.examples import Examples
from stages.core.errors import UserError
from stages.core.model import vocabulary

LogitChunks = Callable[[Tensor, int], Iterable[Tensor]]  # of tokens [1, length], so many at a time
Teacher = Callable[[batches.Batch, slice], Tensor]  # its logits at some of the scored positions
_CHUNK = 128


@dataclass(frozen=True)
class Agreement:
    """How close a model's predictions are to a reference's."""

    kl: float  # KL(reference ‖ model) per scored position, in nats
    top1: float  # the share of scored positions where both rank the same token first


@dataclass(frozen=True)
class Fidelity(Agreement):
    """The agreement with the original, and what else the same logits show."""

    perplexity: float
    original_perplexity: float
    with_teacher: dict[str, Agreement]  # of "model" and "original", if there is another teacher
    # Each sequence's sum over the mean length, so that their mean is the figure of the whole.
    kl_by_sequence: list[float]  # against the teacher, if there is one
    loss_by_sequence: list[float]
    kl_by_position: list[float]  # against the original


@torch.no_grad()
def compare(
    model: LogitChunks, original: Teacher, examples: Examples, teacher: Teacher | None = None
) -> Fidelity:
    """Returns how well `model` agrees with `original`, with one chunk's logits in memory."""
    sums: defaultdict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    positions, so_far = 0, [torch.zeros(2, dtype=torch.float64)]
    by_position: list[float] = []
    for index in tqdm(range(len(examples)), desc="comparing logits", unit="seq"):
        batch = batches.collate(examples, [index], torch.device("cpu"))
        positions += len(batch.scored)
        for rows, found in _scored(model(batch.tokens, _CHUNK), batch):
            logits = {"model": found, "original": original(batch, rows)}
            logs = {name: one.float().log_softmax(-1) for name, one in logits.items()}
            agreement = _agreement(logs["original"], logs["model"])
            sums["agreement"] += agreement.sum(1)
            by_position += agreement[0].tolist()
            # A sequence's last position has a distribution, but no next token to predict.
            following = batch.following[rows][batch.following[rows] >= 0, None]
            for name, log_q in logs.items():
                loss = -float(log_q.gather(1, following).sum())
                sums[f"{name} loss"] += torch.tensor([loss, len(following)])
            if teacher:
                log_p = vocabulary.resize_logits(teacher(batch, rows), found.shape[-1])
                log_p = log_p.log_softmax(-1)
                for name, log_q in logs.items():
                    sums[name] += _agreement(log_p, log_q).sum(1)
        so_far.append(
            torch.stack([sums["model" if teacher else "agreement"][0], sums["model loss"][0]])
        )
    kl, top1 = (sums["agreement"] / positions).tolist()
    if not math.isfinite(kl):
        raise UserError(
            "the logits are not finite on the test data. Set evaluate.kv_cache_precision to f32, "
            "and evaluate.dynamic_quantization_group_size to 0."
        )
    ours, theirs = (math.exp(torch.div(*sums[f"{name} loss"])) for name in logits)
    taught = {name: Agreement(*(sums[name] / positions).tolist()) for name in logits if teacher}
    counts = torch.tensor([positions, sums["model loss"][1]]) / len(examples)
    kls, losses = (torch.stack(so_far).diff(dim=0) / counts).T.tolist()
    return Fidelity(kl, top1, ours, theirs, taught, kls, losses, by_position)


def _scored(chunks: Iterable[Tensor], batch: batches.Batch) -> Iterator[tuple[slice, Tensor]]:
    """Yields, for each chunk that has any, which scored positions it has, and their logits."""
    start = 0
    for chunk in chunks:
        bounds = torch.tensor([start, start + len(chunk)])
        first, end = torch.searchsorted(batch.scored, bounds).tolist()
        if first < end:
            yield slice(first, end), chunk[batch.scored[first:end] - start]
        start += len(chunk)


def _agreement(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Returns [2, positions]: the KL, and 1 where both rank the same token first."""
    kl = (log_p - log_q).mul_(log_p.exp()).sum(-1)
    return torch.stack([kl, log_q.argmax(-1) == log_p.argmax(-1)])
