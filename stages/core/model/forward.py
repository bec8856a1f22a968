"""Runs a model up to its last hidden states, and compares outputs."""

from torch import Tensor
from transformers import PreTrainedModel

from stages.core.data.batches import Batch


def hidden_states(model: PreTrainedModel, batch: Batch, **inputs: Tensor) -> Tensor:
    """Returns the last hidden states at the scored positions: [positions, width]."""
    output = model.base_model(input_ids=batch.tokens, use_cache=False, **inputs)
    hidden: Tensor = output.last_hidden_state
    return hidden.flatten(0, 1).index_select(0, batch.scored)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Returns the root-mean-square difference, as a share of the spread within expected rows."""
    expected = expected.float()
    spread = (expected - expected.mean(-1, keepdim=True)).norm()
    return float((actual.float() - expected).norm() / spread)
