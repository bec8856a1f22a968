"""Puts each export where users take it from, with its card and the base model's licence."""

from pathlib import Path
from typing import Any

from stages.core.pipeline import artifacts
from stages.core.report import diagnosis, model_card, sizing, summary
from stages.core.report.results import Result, Shared, ladder, verdict

_LADDER = "ladder.svg"


def of_exports(results: list[Result], shared: Shared) -> dict[str, Any]:
    """Fills the one folder that these entries share. Returns what its manifest holds."""
    first, folder = results[0], results[0].entry.folder
    artifacts.link(first.export, folder)
    for result in results:
        for name, renamed in result.entry.renamed.items():
            artifacts.share(result.export / name, folder / renamed)
    if len(results) > 1:
        files = {result.entry.name: result.metrics for result in results}
        (folder / _LADDER).write_text(sizing.ladder_chart(files), encoding="utf-8")
    recipe = shared.recipe_of(results)
    known = model_card.write(
        folder,
        shared.templates / first.entry.card,
        shared.base,
        recipe,
        first.entry.served_by,
        gates=verdict(results),
        table=summary.table(first.metrics),
        kinds=summary.by_kind(first.metrics),
        task=summary.task(first.metrics, first.tasks),
        ladder=ladder(results),
        files=[name for result in results for name in result.entry.renamed.values()],
        calibration=diagnosis.of_calibration(shared.calibration, first.rounding),
        metrics=first.metrics,
        notes=first.notes,
    )
    fields = first.notes | {"enabled": True, "base": known, "recipe": recipe}
    artifacts.write_manifest(folder, **fields)
    return fields


def of_float_model(export: Path, folder: Path, shared: Shared) -> None:
    """Does so for the float checkpoint, if the run has written one."""
    if (fields := artifacts.link(export, folder))["enabled"]:
        template = shared.templates / "float_card.md"
        model_card.write(folder, template, shared.base, shared.recipe, "Transformers")
    artifacts.write_manifest(folder, **fields)
