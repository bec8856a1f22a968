"""The float models' predictions on the test data, which the evaluations compare with."""

from pathlib import Path

import torch

from stages.core import paths
from stages.core.base import pins
from stages.core.data.examples import Examples
from stages.core.model import devices, loading, streaming, tuned_float
from stages.core.teacher import cache

_TOKENS_AT_ONCE = 1024


def write(
    folder: Path, parts: dict[str, Examples], device: torch.device, adapter: Path | None = None
) -> None:
    """Stores the head and last hidden states in fp32: the original's, or the tuned model's."""
    size = max(
        1, _TOKENS_AT_ONCE // max(len(one.tokens) for part in parts.values() for one in part)
    )
    model = loading.load_mapped(pins.fetch(pins.read(paths.MODEL_PIN)))
    tuned = tuned_float.replacements(adapter, model, device) if adapter else {}
    streaming.stream_what_does_not_fit(model, tuned, devices.Placement(device, torch.float32))
    cache.write(folder, model, parts, size, dtype=torch.float32)
