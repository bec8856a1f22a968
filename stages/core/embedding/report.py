"""What the report and the model card say about an embedding model."""

from pathlib import Path
from typing import Any

from stages.core import paths
from stages.core.embedding import scores
from stages.core.embedding.scores import title
from stages.core.pipeline import artifacts
from stages.core.report import charts

_WORST = 8
_SENTENCES = {
    "better": "Tuning raised {} by more than noise.",
    "worse": "Tuning lowered {} by more than noise.",
    "within noise": "Tuning changed {} by no more than noise.",
    "unchanged": "Tuning left {} as it was.",
}


def gather() -> dict[str, Any]:
    """Returns the scores of metrics/eval.json, with the noise in the export's differences."""
    metrics = artifacts.read_manifest(paths.EVALUATION)["metrics"]
    noise = {}
    for name, folder in [
        ("torch", paths.ADAPTER_EVALUATION),
        ("initial", paths.INITIAL_EVALUATION),
    ]:
        metrics[name], changes = artifacts.read_manifest(folder)["metrics"], _changes(folder)
        # A single case has no interval: its score could be anything.
        halves = {key: change["interval"] for key, change in changes.items()}
        noise[name] = {key: 1.0 if half is None else round(half, 6) for key, half in halves.items()}
    counts = {key: change["count"] for key, change in changes.items()}
    chance = artifacts.read_record(paths.EVALUATION / paths.DETAILS)["chance"]
    tuning = {"kept_step": artifacts.read_manifest(paths.ADAPTER_EVALUATION)["step"]}
    return {**metrics, "cases": counts, "noise": noise, "chance": chance, "tuning": tuning}


def _changes(folder: Path) -> dict[str, dict[str, Any]]:
    """Returns how the export differs from the model that was scored in `folder`."""
    before, after = (artifacts.read_record(f / paths.DETAILS) for f in (folder, paths.EVALUATION))
    keys = ["spearman"] * bool(after["cosines"]) + ["accuracy"] * bool(after["margins"])
    keys += [f"{name}_recall_at_1" for name in after["ranks"]]
    return {key: scores.change(key, before, after) for key in keys}


def table(metrics: dict[str, Any]) -> list[list[str]]:
    """Returns the scores as rows of text, with a header."""
    columns = metrics["initial"], metrics["torch"], metrics
    rows = [[title(key), *(f"{column[key]:.3f}" for column in columns)] for key in columns[0]]
    size = ["Size, MB", "", "", f"{metrics['size_mb']:,.1f}"]
    return [["", "Untuned", "Adapter", "Export"], *rows, size]


def content(
    metrics: dict[str, Any], triplets: list[Any], curves: tuple[Path, Path]
) -> dict[str, Any]:
    """Returns the template's values. The `triplets` are those that were scored."""
    items = {"spearman": "pairs", "accuracy": "triplets"}
    changes = _changes(paths.INITIAL_EVALUATION)
    gains = [(title(key), items.get(key, "queries"), change) for key, change in changes.items()]
    outcome = gains[0][2]["outcome"] if gains else ""
    margins = artifacts.read_record(paths.EVALUATION / paths.DETAILS)["margins"]
    worst = sorted(zip(margins, triplets, strict=True))[:_WORST]
    return {
        "metrics": metrics,
        "table": table(metrics),
        "gains": gains,
        "verdict": _SENTENCES[outcome].format(gains[0][0]) if gains else "Nothing was scored.",
        "outcome": outcome,
        "curves": charts.losses(*curves),
        "wrong": [triplet for margin, triplet in worst if margin <= 0],
    }
