"""The learner of the float model, and what it leaves. PEFT is imported only if it is needed."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from stages.core.data.examples import Examples
from stages.core.model import devices, loading, spilling, tuned_float
from stages.core.model.ranks import Ranks
from stages.core.pipeline import pins
from stages.core.train import objectives
from stages.core.train.learner import Learner
from stages.core.train.trainable import full_weights

# Rows that only ever lost to other tokens are near each other, and not always equal. This is the
# distance within which two count as the same, as a share of a median row's length. In
# SmolLM2-135M-Instruct the unused rows are 0.0006 apart, and its marks of a turn 0.12 from them.
_NEAR = 0.05
_ROWS_AT_ONCE = 8192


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


def untrained_tokens(model: PreTrainedModel, train: Examples, marks: Iterable[int]) -> list[int]:
    """Returns those of the special tokens `marks` that `train` uses, and whose rows are not unique.

    A base model often leaves the token that ends a turn with the same row as all its reserved
    tokens, in the embeddings or in the head. Equal rows get equal logits, whatever the layers
    before them learn, so no answer would ever stop.
    """
    used = np.unique(train.tokens[np.isin(train.tokens, list(marks))]).tolist()
    tables = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    return sorted({token for table in tables for token in _with_a_twin(table.data, used)})


def _with_a_twin(table: Tensor, tokens: list[int]) -> list[int]:
    if not tokens:
        return []
    rows, lengths, distances = table[tokens].float(), [], []
    for part in table.split(_ROWS_AT_ONCE):
        lengths.append((wide := part.float()).norm(dim=1))
        distances.append(torch.cdist(rows, wide).topk(min(2, len(part)), largest=False).values)
    nearest = torch.cat(distances, dim=1).kthvalue(2).values  # The first is the row itself.
    is_near = nearest <= _NEAR * torch.cat(lengths).median()
    return [token for token, near in zip(tokens, is_near.tolist(), strict=True) if near]
