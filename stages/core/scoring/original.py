"""The float models' predictions on the test data, which the evaluations compare with."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from stages.core import paths
from stages.core.base import pins
from stages.core.data import examples
from stages.core.model import devices, loading, streaming, tuned_float
from stages.core.teacher import cache

_TOKENS_AT_ONCE = 1024


def write(folder: Path, where: devices.Placement, adapter: Path | None = None) -> None:
    """Stores the head and last hidden states: the original's, or with `adapter` the tuned model's.

    They are computed in fp32, whatever the dtype of `where`.
    """
    where = devices.Placement(where.device, torch.float32)
    test = examples.read(paths.TOKENS, "test")
    size = max(1, _TOKENS_AT_ONCE // max(len(one.tokens) for one in test))
    model = loading.load_mapped(pins.fetch(pins.read(paths.MODEL_PIN)))
    tuned = tuned_float.replacements(adapter, model, where.device) if adapter else {}
    streaming.stream_what_does_not_fit(model, tuned, where)
    cache.write(folder, model, {"test": test}, size, dtype=torch.float32)


@contextmanager
def temporary(where: devices.Placement, adapter: Path | None = None) -> Iterator[Path]:
    """Yields a folder that `write` has filled, and deletes it afterwards."""
    with tempfile.TemporaryDirectory(dir=paths.ORIGINAL_EVALUATION.parent, prefix=".") as own:
        write(Path(own), where, adapter)
        yield Path(own)
