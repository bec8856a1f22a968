"""Scores an OpenVINO export's predictions, and writes them with whatever else was measured."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from stages.core import paths
from stages.core.evaluation import fidelity, predictions
from stages.core.formats.openvino import ir, runtime
from stages.core.formats.settings import Evaluate
from stages.core.pipeline import artifacts

Scores = tuple[predictions.Metrics, dict[str, Any]]  # and the details behind the metrics


def write(
    folder: Path, export: Path, settings: Evaluate, more: Callable[[Any], Scores] | None = None
) -> None:
    """Writes the scores to `folder`. `more` is given the loaded model."""
    artifacts.read_manifest(export)
    is_of_tuned = artifacts.read_manifest(paths.FLOAT_EVALUATION).get("rerounded")
    tuned_float = paths.FLOAT_EVALUATION if is_of_tuned else None
    model = runtime.load(export, settings)
    predicting = fidelity.of_chunks(partial(runtime.logit_chunks, model))
    metrics, details = predictions.score(lambda _: predicting, tuned_float)
    metrics["size_mb"] = ir.size_bytes(export) / 1e6
    more_metrics, more_details = more(model) if more else ({}, {})
    artifacts.write_record(folder / paths.DETAILS, **details, **more_details)
    artifacts.write_manifest(folder, **predictions.beside(metrics | more_metrics, tuned_float))
    print(f"KL {metrics['kl']:.4f}, and {metrics['worst_kl']:.4f} on the worst kind")
