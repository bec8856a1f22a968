"""Puts each export where users take it from, with its card and the base model's licence."""

from pathlib import Path
from typing import Any

from stages.core.pipeline import artifacts
from stages.core.pipeline.settings import Params
from stages.core.report import model_card, sizing, summary
from stages.core.report.results import (
    Result,
    Shared,
    ladder,
    of_tuning,
    on_kinds,
    task_table,
    verdict,
)

_LADDER = "ladder.svg"
# The stages that touch the weights.
_IN_FLOAT, _OF_AN_ENTRY = ["merge", "tune_float", "rotate"], ["compress", "finetune", "export"]


def of_exports(results: list[Result], shared: Shared, p: Params) -> dict[str, Any]:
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
    stages = [f"{stage}@{result.entry.name}" for result in results for stage in _OF_AN_ENTRY]
    known = model_card.write(
        folder,
        shared.templates / first.entry.card,
        shared.base,
        shared.notices,
        recipe,
        model_card.making([*_IN_FLOAT, *stages], p, first.rounding.get("device")),
        first.entry.served_by,
        gates=verdict(results),
        table=summary.table(first.metrics),
        kinds=summary.by_kind(first.metrics),
        task=task_table(first, shared),
        changed=of_tuning(first, shared),
        references=summary.references(first.metrics),
        ladder=ladder(results),
        files=[name for result in results for name in result.entry.renamed.values()],
        calibration=on_kinds(first, shared, p.run),
        metrics=first.metrics,
        notes=first.notes,
        speed=first.speed,
    )
    fields = first.notes | {"enabled": True, "base": known, "recipe": recipe}
    artifacts.write_manifest(folder, **fields)
    return fields


def of_float_model(export: Path, folder: Path, shared: Shared, p: Params) -> None:
    """Does so for the float checkpoint, if the run has written one."""
    if (fields := artifacts.link(export, folder))["enabled"]:
        template = shared.templates / "float_card.md"
        made = model_card.making(_IN_FLOAT, p)
        model_card.write(
            folder,
            template,
            shared.base,
            shared.notices,
            shared.recipe,
            made,
            "Transformers",
            notes=fields,
        )
    artifacts.write_manifest(folder, **fields)
