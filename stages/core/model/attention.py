"""Faster decoding for models whose query heads share keys and values.

Given a padding mask, Transformers copies the whole KV cache once per query head for each new
token, which costs more than the rest of the step. Here the heads that share a key head are passed
as that head's successive queries instead, so nothing is copied.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask


@contextmanager
def replacing_sdpa(model: Any, name: str, attend: Callable[..., Any]) -> Iterator[None]:
    """Has `model` call `attend`, registered as `name`, in place of SDPA, with SDPA's masks.

    A model that uses another attention, or is no torch model, stays as it is.
    """
    if not isinstance(model, PreTrainedModel) or model.config._attn_implementation != "sdpa":
        yield
        return
    AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, sdpa_mask)
    model.set_attn_implementation(name)
    try:
        yield
    finally:
        model.set_attn_implementation("sdpa")


def grouped_decoding(model: Any) -> AbstractContextManager[None]:
    """Returns a context in which `model` decodes without copying its KV cache."""
    return replacing_sdpa(model, "quantmill_grouped", _attend)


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
    if length > 1 or mask_per_head:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    output = torch.nn.functional.scaled_dot_product_attention(
        query.reshape(rows, key.shape[1], -1, width),
        key,
        value,
        None if attention_mask is None else attention_mask[..., : key.shape[2]],
        scale=options.get("scaling"),
    )
    return output.reshape(rows, 1, heads, -1), None
