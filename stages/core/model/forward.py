"""Runs a model up to its last hidden states, and compares outputs."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from stages.core.data.batches import Batch

_ATTENTION = {"full_attention", "sliding_attention"}


def hidden_states(model: PreTrainedModel, batch: Batch, **inputs: Tensor) -> Tensor:
    """Returns the last hidden states at the scored positions: [positions, width]."""
    given, scored = {"input_ids": batch.tokens, **inputs}, batch.scored
    if not inputs and _sharing_pays(model, batch):
        given, scored = _in_one_row(batch, model.dtype)
    hidden: Tensor = model.base_model(**given, use_cache=False).last_hidden_state
    return hidden.flatten(0, 1).index_select(0, scored)


def _sharing_pays(model: PreTrainedModel, batch: Batch) -> bool:
    """Whether running the common prefix once is quicker, and a mask alone says who sees whom."""
    if not batch.shared:
        return False
    config, (rows, length) = model.config.get_text_config(), batch.tokens.shape
    only_attends = (
        model.is_backend_compatible()
        and not model._is_stateful
        and config._attn_implementation in ("sdpa", "eager")
        and set(getattr(config, "layer_types", None) or ()) <= _ATTENTION
        and length <= (getattr(config, "sliding_window", None) or length)
    )
    # A token costs about as much in the linear layers as attending to six times the width does.
    packed, linear = batch.shared + rows * (length - batch.shared), 6 * config.hidden_size
    return only_attends and packed * (linear + packed) < 0.75 * rows * length * (
        linear + length / 2
    )


def _in_one_row(batch: Batch, dtype: torch.dtype) -> tuple[dict[str, Tensor], Tensor]:
    """Returns inputs with the prefix and then each example's rest, and where the scored ones are.

    A long system prompt or list of tools is most of each example, and is so computed once.
    """
    (rows, length), shared, device = batch.tokens.shape, batch.shared, batch.tokens.device
    rest = length - shared
    places = torch.arange(shared + rows * rest, device=device)
    in_prefix, row = places < shared, ((places - shared) // max(rest, 1)).clamp(min=0)
    positions = places - row * rest
    sees = (places[:, None] >= places) & (in_prefix | (row[:, None] == row))
    mask = torch.zeros_like(sees, dtype=dtype).masked_fill(~sees, torch.finfo(dtype).min)
    inputs = {
        "input_ids": batch.tokens[row, positions][None],
        "position_ids": positions[None],
        "attention_mask": mask[None, None],
    }
    example, position = batch.scored // length, batch.scored % length
    return inputs, position + (position >= shared) * example * rest


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Returns the root-mean-square difference, as a share of the spread within expected rows."""
    expected = expected.float()
    spread = (expected - expected.mean(-1, keepdim=True)).norm()
    return float((actual.float() - expected).norm() / spread)
