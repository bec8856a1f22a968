"""Sizes the batches of inference by the free memory, and halves those that still do not fit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch

from stages.core.model import devices

T = TypeVar("T")
BatchSize = int | Literal["auto"]
# Of the free memory. The allocator wastes some on a GPU, and a host has other processes.
_USABLE = {"cuda": 0.85, "cpu": 0.25}
# Beyond these, a larger batch is no faster. On a CPU it falls out of the caches.
_MOST_TOKENS = {"cuda": 2**15, "cpu": 2**10}


@dataclass
class Halving:
    """The size of a batch, which is halved for good whenever one runs out of memory."""

    size: int
    unit: str

    def run(self, attempt: Callable[[int], T]) -> T:
        """Returns `attempt(size)`. It is called again after a failure, and may go on from there."""
        while True:
            try:
                return attempt(self.size)
            except RuntimeError as error:
                if self.size == 1 or not is_out_of_memory(error):
                    raise
            self.size //= 2
            devices.free_memory()  # Only here has the traceback let go of the attempt's tensors.
            print(f"out of memory, so going on with batches of {self.size:,} {self.unit}")


def is_out_of_memory(error: RuntimeError) -> bool:
    """Whether torch could not allocate. On the host it has no exception class for that."""
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def how_many_fit(each_bytes: int, device: torch.device, most: int) -> int:
    """Returns how many things of that size the free memory holds, from 1 to `most`."""
    return max(1, min(most, int(_USABLE[device.type] * devices.free_bytes(device)) // each_bytes))


def activation_bytes(config: Any, dtype: torch.dtype) -> int:
    """Returns about what one token takes in a pass without gradients, logits and a KV cache."""
    config = config.get_text_config()
    width, inner = config.hidden_size, getattr(config, "intermediate_size", None)
    inner = max(inner) if isinstance(inner, list) else inner or 4 * width
    chosen = getattr(config, "num_experts_per_tok", None) or 0
    routed = chosen * (4 * (getattr(config, "moe_intermediate_size", None) or inner) + 4 * width)
    return int(dtype.itemsize * (max(4 * inner, routed) + 10 * width))


def tokens_that_fit(model: Any) -> int:
    """Returns how many tokens a placed model should take in one such pass."""
    each_bytes = activation_bytes(model.config, model.dtype)
    return how_many_fit(each_bytes, model.device, _MOST_TOKENS[model.device.type])
