"""Puts each export where users take it from, with its card and the base model's licence."""

from pathlib import Path
from typing import Any

from stages.core.evaluation import gates
from stages.core.pipeline import artifacts, pins
from stages.core.report import diagnosis, model_card, sizing, summary
from stages.core.report.results import Result, Shared

_LADDER = "ladder.svg"


def of_exports(
    results: list[Result],
    judged: dict[str, list[gates.Gate]],
    shared: Shared,
    base: pins.Pin,
    templates: Path,
) -> dict[str, Any]:
    """Fills the one folder that these entries share. Returns what its manifest holds."""
    first, folder = results[0], results[0].entry.folder
    artifacts.link(first.export, folder)
    for result in results:
        for name, renamed in result.entry.renamed.items():
            artifacts.share(result.export / name, folder / renamed)
    files = {result.entry.name: result.metrics for result in results}
    if len(results) > 1:
        (folder / _LADDER).write_text(sizing.ladder_chart(files), encoding="utf-8")
    known = model_card.write(
        folder,
        templates / first.entry.card,
        base,
        shared.recipe,
        first.entry.served_by,
        gates=gates.described(gates.together({name: judged[name] for name in files})),
        table=summary.table(first.metrics),
        kinds=summary.by_kind(first.metrics),
        task=summary.task(first.metrics, first.tasks),
        ladder=summary.ladder(files) if len(results) > 1 else [],
        files=[name for result in results for name in result.entry.renamed.values()],
        calibration=diagnosis.of_calibration(shared.calibration, first.rounding),
        metrics=first.metrics,
        notes=first.notes,
    )
    fields = first.notes | {"enabled": True, "base": known, "recipe": shared.recipe}
    artifacts.write_manifest(folder, **fields)
    return fields


def of_float_model(
    export: Path, folder: Path, shared: Shared, base: pins.Pin, template: Path
) -> None:
    """Does so for the float checkpoint, if the run has written one."""
    if (fields := artifacts.link(export, folder))["enabled"]:
        model_card.write(folder, template, base, shared.recipe, "Transformers")
    artifacts.write_manifest(folder, **fields)
