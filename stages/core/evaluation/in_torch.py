"""Runs the float model on the test data in fp32: as it is, or with other weights."""

from pathlib import Path

import torch

from stages.core import paths
from stages.core.data.examples import Examples
from stages.core.evaluation import replies
from stages.core.model import devices, loading, original_model, streaming
from stages.core.model.devices import Placement
from stages.core.pipeline import pins
from stages.core.train import teacher_cache


def run(
    folder: Path,
    parts: dict[str, Examples],
    where: Placement,
    batch_size: int,
    changes: streaming.Changes | None = None,
) -> dict[str, float]:
    """Stores its head, its last hidden states and any replies. Returns the replies' scores."""
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    model, exact = loading.load_mapped(checkpoint), Placement(where.device, torch.float32)
    streaming.stream_what_does_not_fit(model, changes(model) if changes else {}, exact)
    teacher_cache.write(folder, model, parts, None, dtype=torch.float32)
    del model
    if not replies.are_asked():
        return {}
    devices.free_memory()
    return replies.score(folder, original_model.load(checkpoint, where, changes), batch_size)
