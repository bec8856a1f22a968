"""Finds the tokens of the training data that the model has never learnt.

A base model often leaves the token that ends a turn with the same row as all its reserved tokens.
Equal rows get equal logits, whatever the layers before them learn, so no answer would ever stop.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from stages.core.data.examples import Examples

# Rows that only ever lost to other tokens are near each other, and not always equal. This is the
# distance within which two count as the same, as a share of a median row's length. In
# SmolLM2-135M-Instruct the unused rows are 0.0006 apart, and its marks of a turn 0.12 from them.
_NEAR = 0.05
_ROWS_AT_ONCE = 8192


def find(model: PreTrainedModel, train: Examples, marks: Iterable[int]) -> list[int]:
    """Returns those of the special tokens `marks` that `train` uses, and whose rows are not unique.

    The row may be that of the embeddings or that of the head.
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
