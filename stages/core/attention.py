"""Faster decoding on the CPU for models whose query heads share keys and values.

Given a padding mask, Transformers copies the whole KV cache once per query head for each new
token, which costs more than the rest of the step. Here the heads that share a key head are passed
as that head's successive queries instead, so nothing is copied.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


@contextmanager
def grouped_decoding() -> Iterator[None]:
    ALL_ATTENTION_FUNCTIONS["sdpa"] = _attend
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]  # This removes only the override.


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> Any:
    rows, heads, length, width = query.shape
    mask_per_head = attention_mask is not None and attention_mask.shape[1] > 1
    if length > 1 or mask_per_head or not query.is_cpu:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    output = torch.nn.functional.scaled_dot_product_attention(
        query.reshape(rows, key.shape[1], -1, width),
        key,
        value,
        None if attention_mask is None else attention_mask[..., : key.shape[2]],
        scale=options.get("scaling"),
    )
    return output.reshape(rows, 1, heads, -1), None
