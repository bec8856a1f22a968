"""Gathers the scores of a whole run."""

from typing import Any

from stages.core import paths
from stages.core.pipeline import artifacts, pins
from stages.core.report import summary


def gather() -> dict[str, Any]:
    """Returns the scores of metrics/eval.json."""
    last, first, plain = map(
        artifacts.read_manifest, (paths.EVALUATION, paths.INITIAL_EVALUATION, paths.BASELINE)
    )
    found = summary.flattened(last) | {
        "kl_against": paths.shareable(pins.read(paths.TEACHER_PIN).name)
    }
    found["initial"] = first["metrics"]
    found |= {"baseline": plain["metrics"]} if "metrics" in plain else {}
    adapter, epoch = (
        artifacts.read_manifest(paths.ADAPTER),
        artifacts.read_manifest(paths.TUNED)["epoch"],
    )
    epoch = epoch or (adapter["epoch"] if adapter.get("rerounded") else 0)
    return found | {"tuning": summary.tuning(paths.LOSS_CURVE, paths.VALIDATION_CURVE, epoch)}
