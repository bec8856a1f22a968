"""The learner of the float model, and what it leaves. PEFT is imported only if it is needed."""

from pathlib import Path

from torch import Tensor

from stages.core.model import devices, loading, spilling, tuned_float
from stages.core.model.ranks import Ranks
from stages.core.pipeline import pins
from stages.core.train import objectives
from stages.core.train.learner import Learner
from stages.core.train.trainable import full_weights


def learner(
    base: pins.Pin,
    rank: int | None,
    tokens: list[int],
    seed: int,
    where: devices.Placement,
    ranks: Ranks,
    data: objectives.Data,
) -> Learner:
    """Returns a learner of adapters and of the rows of `tokens`, or with no rank of all weights."""
    model = loading.load_mapped(pins.fetch(base))
    if rank is None:
        return full_weights.of_all(model, where, ranks)
    from stages.core.train.trainable import peft_lora

    working_bytes = objectives.least_bytes(model, where, data)
    return peft_lora.learner(model, rank, seed, where, ranks, tokens, working_bytes)


def save(
    folder: Path, base: pins.Pin, rank: int | None, tokens: list[int], tuned: dict[str, Tensor]
) -> None:
    """Stores what such a learner has learnt, as `tuned_float` reads it."""
    if rank is None:
        spilling.write(folder / tuned_float.WEIGHTS, tuned)
        return
    from stages.core.train.trainable import peft_lora

    skeleton = loading.skeleton(loading.load_config(pins.fetch(base)))
    peft_lora.save(folder, skeleton, rank, tuned, base, tokens)
