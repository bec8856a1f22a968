"""The limits that `auto` stands for, which follow from an export's bits a weight."""

import math
from typing import Any, NamedTuple

import numpy as np

from stages.core.formats.format import Format


class Limits(NamedTuple):
    """What `auto` stands for in the gates of these names, for a model that teaches itself."""

    max_kl: float
    max_worst_kl: float | None
    min_top1: float
    min_similarity: float | None
    max_runaway: float | None


# They lie between what GPTQ reaches and what weaker methods do: see docs/evaluation.md.
LIMITS = Limits(0.10, 0.20, 0.83, 0.75, 0.20)
# The factor on the KL of `LIMITS` at so many bits a weight. 4.3125 is 4 bits with a scale and a
# zero point for each 64 weights, and 4.03 is 4 bits by whole rows.
_KL_FACTORS = {2.03: 32.0, 4.03: 2.0, 4.3125: 1.0, 5.0: 1.0, 8.0: 0.5}
_COARSE_HEAD = 4.5  # bits a weight, at which the head may add as much KL as `LIMITS` allows
_FINE_HEAD = 8.0  # and from which it may add none
_CHANGED_BY_PRESET: dict[str, dict[str, Any]] = {
    # Tuning must beat AWQ alone, and on the kinds of text that it never sees, plain rounding.
    "qat": Limits(0.16, 0.50, 0.815, 0.70, 0.30)._asdict(),
    "benchmark": dict.fromkeys(("max_worst_kl", "min_similarity", "max_runaway")),
}


def of(entry: Format, preset: str | None, metrics: dict[str, Any]) -> Limits:
    """Returns those of the export that has these metrics."""
    bits = metrics["bits_per_weight"], metrics.get("head_bits", _FINE_HEAD)
    changed = _CHANGED_BY_PRESET.get(preset or "auto", {})
    return at(*bits, LIMITS._replace(**changed), entry.kl_factor)


def at(
    bits: float, head_bits: float = _FINE_HEAD, limits: Limits = LIMITS, factor: float | None = None
) -> Limits:
    """Returns what `limits`, which hold for the default, are at so many bits a weight.

    A format may bring its own `factor` on the KL.
    """
    logarithms = np.log2(list(_KL_FACTORS.values()))
    factor = factor or 2 ** float(np.interp(bits, list(_KL_FACTORS), logarithms))
    # A plan may save its bytes on the head, which is a third of a small model.
    factor += 4 ** (_COARSE_HEAD - head_bits) if head_bits < _FINE_HEAD else 0
    # Two tokens change places about as often as the logits err, and the KL is that error squared.
    # Even an almost exact copy turns some near ties, so the limits on those never tighten.
    error = math.sqrt(max(1.0, factor))
    kl, worst, top1, similarity, runaway = limits
    return Limits(
        round(kl * factor, 4),
        worst and round(worst * factor, 4),
        round(max(0.0, 1 - (1 - top1) * error), 3),
        similarity and round(max(0.0, 1 - (1 - similarity) * error), 3),
        runaway and round(min(1.0, runaway * error), 3),
    )
