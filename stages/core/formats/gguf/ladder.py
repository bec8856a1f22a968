"""Makes one file of the ladder: plans it, rounds it, writes it and scores it."""

from collections import Counter
from functools import partial
from pathlib import Path

import torch

from stages.core import paths
from stages.core.data import examples, served
from stages.core.evaluation import in_torch, predictions
from stages.core.formats.gguf import file, planning, settings
from stages.core.model import devices, loading, tuned_float
from stages.core.pipeline import artifacts, pins, resuming
from stages.core.quant import compression, inventory
from stages.core.quant.rotation import fusion


def make(
    folder: Path,
    kind: settings.Type,
    limit_mb: float | None,
    device: torch.device,
    scoring: devices.Placement,
    batch_size: int,
) -> None:
    """Leaves the file in `folder`, and its scores in the manifest. It resumes what is there."""
    checkpoint = pins.fetch(pin := pins.read(paths.MODEL_PIN))
    header = file.Header(Path(pin.name).name, served.exported_tokenizer(), served.generation())
    model = loading.load_mapped(checkpoint)
    tuned = tuned_float.replacements(paths.ADAPTER, model, device)
    weights = fusion.stored_replacements(paths.ROTATION, model, device, tuned)
    matrices = inventory.parse(artifacts.read_manifest(paths.SENSITIVITY)["matrices"])
    grids = planning.choose(model, matrices, header, kind, limit_mb)
    counts = Counter(grid.name for grid in grids.values()).most_common()
    print(f"{settings.label(kind)}: " + ", ".join(f"{count} × {name}" for name, count in counts))

    calibration, work = examples.read(paths.CALIBRATION, "calibration"), folder / "work"
    devices.keep_freed_memory()
    how = device, resuming.reopened(work), grids, paths.SENSITIVITY
    rounded = compression.on_grids(model, weights, calibration, *how)
    del model, tuned, weights
    devices.free_memory()
    name = kind if isinstance(kind, str) else ""
    file.write(folder / file.FIRST, loading.load_mapped(checkpoint), rounded, header, name)

    states, is_tuned = work / "states", artifacts.read_manifest(paths.FLOAT_EVALUATION)["enabled"]
    of_replies = in_torch.run(
        states, predictions.parts(), scoring, batch_size, lambda _: rounded.replacements()
    )
    source = paths.FLOAT_EVALUATION if is_tuned else None
    metrics = predictions.score(partial(predictions.of_stored, states), source)[0] | of_replies
    metrics["size_mb"] = (folder / file.FIRST).stat().st_size / 1e6
    scores = predictions.beside(metrics, source)
    resuming.discard(work)
    artifacts.write_manifest(folder, **scores)
