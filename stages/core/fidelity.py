"""Compares two models' next-token distributions on held-out examples."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from stages.core import batches
from stages.core.errors import UserError
from stages.core.examples import Examples

Logits = Callable[[Tensor], Tensor]  # tokens [1, length] to logits [length, vocabulary]
_CHUNK = 128


@dataclass(frozen=True)
class Fidelity:
    kl: float  # KL(original ‖ model) per scored position, in nats
    top1: float  # the share of scored positions where both rank the same token first
    perplexity: float
    original_perplexity: float


@torch.no_grad()
def compare(model: Logits, original: Logits, examples: Examples) -> Fidelity:
    kl = agreed = loss = original_loss = 0.0
    positions = predictions = 0
    for index in tqdm(range(len(examples)), desc="comparing logits", unit="seq"):
        batch = batches.collate(examples, [index], torch.device("cpu"))
        tokens = batch.tokens[0]
        ours, theirs = model(batch.tokens), original(batch.tokens)
        for chunk in batch.scored.split(_CHUNK):
            log_q = ours[chunk].float().log_softmax(-1)
            log_p = theirs[chunk].float().log_softmax(-1)
            kl += float((log_p.exp() * (log_p - log_q)).sum())
            agreed += float((log_q.argmax(-1) == log_p.argmax(-1)).sum())
            # A sequence's last position has a distribution, but no next token to predict.
            following = tokens[chunk[chunk + 1 < len(tokens)] + 1, None]
            loss -= float(log_q.gather(1, following).sum())
            original_loss -= float(log_p.gather(1, following).sum())
            positions, predictions = positions + len(chunk), predictions + len(following)
    if not math.isfinite(kl):
        raise UserError(
            "the logits are not finite on the test data. Set evaluate.kv_cache_precision to f32, "
            "and evaluate.dynamic_quantization_group_size to 0."
        )
    return Fidelity(
        kl / positions,
        agreed / positions,
        math.exp(loss / predictions),
        math.exp(original_loss / predictions),
    )
