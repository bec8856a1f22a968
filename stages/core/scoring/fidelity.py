"""Compares two models' next-token distributions on held-out examples."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from stages.core.base.errors import UserError
from stages.core.data import batches
from stages.core.data.examples import Examples
from stages.core.model import vocabulary

Logits = Callable[[Tensor], Tensor]  # tokens [1, length] to logits [length, vocabulary]
Teacher = Callable[[batches.Batch, slice], Tensor]  # its logits at some of the scored positions
_CHUNK = 128


@dataclass(frozen=True)
class Agreement:
    kl: float  # KL(reference ‖ model) per scored position, in nats
    top1: float  # the share of scored positions where both rank the same token first


@dataclass(frozen=True)
class Fidelity(Agreement):
    """The reference is the original."""

    perplexity: float
    original_perplexity: float
    with_teacher: dict[str, Agreement]  # of "model" and "original", if there is another teacher
    # Each sequence's sum over the mean length, so that their mean is the figure of the whole.
    kl_by_sequence: list[float]  # against the teacher, if there is one
    loss_by_sequence: list[float]


@torch.no_grad()
def compare(
    model: Logits, original: Logits, examples: Examples, teacher: Teacher | None = None
) -> Fidelity:
    sums: defaultdict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    positions, so_far = 0, [torch.zeros(2, dtype=torch.float64)]
    for index in tqdm(range(len(examples)), desc="comparing logits", unit="seq"):
        batch = batches.collate(examples, [index], torch.device("cpu"))
        logits = {"model": model(batch.tokens), "original": original(batch.tokens)}
        positions += len(batch.scored)
        for start in range(0, len(batch.scored), _CHUNK):
            rows = slice(start, start + _CHUNK)
            logs = {k: v[batch.scored[rows]].float().log_softmax(-1) for k, v in logits.items()}
            sums["agreement"] += _agreement(logs["original"], logs["model"])
            # A sequence's last position has a distribution, but no next token to predict.
            following = batch.following[rows][batch.following[rows] >= 0, None]
            for name, log_q in logs.items():
                loss = -float(log_q.gather(1, following).sum())
                sums[f"{name} loss"] += torch.tensor([loss, len(following)])
            if teacher:
                log_p = vocabulary.resize_logits(teacher(batch, rows), log_q.shape[-1]).log_softmax(
                    -1
                )
                for name, log_q in logs.items():
                    sums[name] += _agreement(log_p, log_q)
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
    return Fidelity(
        kl, top1, ours, theirs, taught, *(torch.stack(so_far).diff(dim=0) / counts).T.tolist()
    )


def _agreement(log_p: Tensor, log_q: Tensor) -> Tensor:
    kl = (log_p.exp() * (log_p - log_q)).sum()
    return torch.stack([kl, (log_q.argmax(-1) == log_p.argmax(-1)).sum()])
