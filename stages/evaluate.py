"""Gives the verdict on every format, and puts each export with its card where users take it."""

from pathlib import Path
from typing import Any

from stages.core import params, paths, running
from stages.core.formats.format import Format
from stages.core.pipeline import artifacts, pins, provenance
from stages.core.pipeline.settings import Params
from stages.core.report import delivery, language_model, model_card, pages, results, task_results
from stages.core.report.results import Result, Shared
from stages.core.train import wandb_logging

PARAMS = "model lr seed data chat teacher rotate compress finetune export task gates run"
_RECIPE = "model lr seed data chat teacher rotate compress finetune task"
_FOLDERS = (
    *(paths.MODEL, paths.GGUF, paths.GGUF_CODES, paths.COMPRESSED_TENSORS),
    *(paths.NVFP4, paths.NVFP4A16, paths.FP8),
)


def main() -> None:
    p = params.load()
    made_of = provenance.of_run(paths.PROVENANCE, "evaluate", params.load_all(Params))
    shared = _shared(p)
    # It goes by the list, since the folders may also hold entries that have left it.
    scored = [_result(p, entry, shared) for entry in p.export.entries()]
    manifests = _deliver(scored, shared)
    metrics = _write_metrics(scored)
    replies = {result.entry.name: result.replies["export"] for result in scored if shared.task}
    task_results.write_table(paths.REPLIES_TABLE, shared.task, replies)
    provenance.write_verdict(paths.VERDICT, made_of, results.verdict(scored), metrics, manifests)

    content = language_model.content(scored, shared, p.run)
    content["model"] = manifests[scored[0].entry.folder]
    pages.write(paths.REPORT, shared.templates / "report.html", **content)
    folders = dict.fromkeys(str(result.entry.folder) for result in scored)
    pages.announce(content, " and ".join(folders), paths.REPORT)


def _shared(p: Params) -> Shared:
    recipe = model_card.recipe(**{name: getattr(p, name) for name in _RECIPE.split()})
    recipe["chat.system"] = artifacts.read_manifest(paths.PREFLIGHT)["chat"]["system"]
    if (scorer := pins.read(paths.SCORER_PIN)) != pins.OFF:
        pins.fetch(scorer)  # It says so if this machine lacks the file.
    models = paths.ORIGINAL_EVALUATION, paths.FLOAT_EVALUATION
    return Shared(
        base=pins.read(paths.MODEL_PIN),
        notices=paths.NOTICES,
        teacher=paths.shareable(pins.read(paths.TEACHER_PIN).name),
        recipe=recipe | {"export.device": p.export.device},
        calibration=artifacts.read_manifest(paths.CALIBRATION),
        epoch_in_float=artifacts.read_manifest(paths.ADAPTER).get("epoch", 0),
        tokens=paths.TOKENS,
        original=paths.ORIGINAL_EVALUATION,
        tuned_float=paths.FLOAT_EVALUATION,
        templates=paths.ROOT / paths.TEMPLATES,
        task=task_results.baselines(paths.TOKENS, *models, p.task.scorer),
    )


def _result(p: Params, entry: Format, shared: Shared) -> Result:
    return results.read(
        p,
        entry,
        shared,
        export=paths.EXPORTS / entry.name,
        scores=paths.SCORES / entry.name,
        tuned=paths.TUNED / entry.name,
        lm_eval=paths.LM_EVAL / entry.name,
    )


def _deliver(scored: list[Result], shared: Shared) -> dict[Path, dict[str, Any]]:
    """Returns the manifest of each folder with an export. DVC needs the others as markers."""
    manifests, p = {}, params.load_all(Params)
    for folder in _FOLDERS:
        artifacts.clear(folder)
        if there := [result for result in scored if result.entry.folder == folder]:
            manifests[folder] = delivery.of_exports(there, shared, p)
        else:
            artifacts.write_manifest(folder, enabled=False)
    delivery.of_float_model(paths.FLOAT_EXPORT, paths.FLOAT_MODEL, shared, p)
    return manifests


def _write_metrics(scored: list[Result]) -> dict[str, Any]:
    """The first entry gives the headline scores, the speed, the tasks' scores and the curves."""
    first, metrics = scored[0], results.published(scored)
    artifacts.write_json(paths.EVAL_METRICS, metrics)
    artifacts.write_json(paths.SPEED_METRICS, first.speed["metrics"])
    artifacts.write_json(paths.LM_EVAL_METRICS, first.tasks)
    curves = paths.LOSS_CURVE, paths.VALIDATION_CURVE
    artifacts.copy_curves(first.curves[0].parent, curves)
    more = {"lm_eval": first.tasks, "speed": first.speed["metrics"]}
    wandb_logging.conclude(params.wandb(Params), curves, metrics | more)
    return metrics


if __name__ == "__main__":
    running.run(main)
