"""Gives the verdict on every format, and puts each export with its card where users take it."""

import shutil

from stages.core import params, paths, running
from stages.core.evaluation import gates
from stages.core.pipeline import artifacts, pins
from stages.core.pipeline.settings import Params
from stages.core.report import delivery, language_model, model_card, pages, results
from stages.core.train import wandb_logging

_RECIPE = "model lr seed data chat teacher rotate compress finetune"
PARAMS = "model lr seed data chat teacher rotate compress finetune export gates run"
_DELIVERED = paths.MODEL, paths.GGUF, paths.GGUF_CODES, paths.COMPRESSED_TENSORS


def main() -> None:
    p, base = params.load(), pins.read(paths.MODEL_PIN)
    recipe = model_card.recipe(**{name: getattr(p, name) for name in _RECIPE.split()})
    recipe["chat.system"] = artifacts.read_manifest(paths.PREFLIGHT)["chat"]["system"]
    recipe["export.device"] = p.export.device
    calibration = artifacts.read_manifest(paths.CALIBRATION)
    floats = paths.ORIGINAL_EVALUATION, paths.FLOAT_EVALUATION
    shared = results.Shared(recipe, calibration, paths.TOKENS, *floats)
    epoch = artifacts.read_manifest(paths.ADAPTER).get("epoch", 0)
    teacher = paths.shareable(pins.read(paths.TEACHER_PIN).name)
    # These folders may also hold entries that have left the list.
    parents = paths.EXPORTS, paths.SCORES, paths.TUNED, paths.LM_EVAL
    scored = [
        results.read(entry, export, scores, tuned, lm_eval, epoch, teacher)
        for entry in p.export.entries()
        for export, scores, tuned, lm_eval in [[parent / entry.name for parent in parents]]
    ]
    judged = {r.entry.name: gates.apply(p, r.entry, r.metrics) for r in scored}
    verdict, first = gates.described(gates.together(judged)), scored[0]

    templates, manifests = paths.ROOT / paths.TEMPLATES, {}
    for folder in _DELIVERED:
        artifacts.clear(folder)
        if there := [result for result in scored if result.entry.folder == folder]:
            manifests[folder] = delivery.of_exports(there, judged, shared, base, templates)
        else:
            artifacts.write_manifest(folder, enabled=False)
    card = templates / "float_card.md"
    delivery.of_float_model(paths.FLOAT_EXPORT, paths.FLOAT_MODEL, shared, base, card)

    each = {
        r.entry.name: {"passed": gates.described(judged[r.entry.name])["passed"], **r.metrics}
        for r in scored
    }
    metrics = {"passed": verdict["passed"], **first.metrics, "formats": each}
    artifacts.write_json(paths.EVAL_METRICS, metrics)
    artifacts.write_json(paths.SPEED_METRICS, first.speed["metrics"])
    artifacts.write_json(paths.LM_EVAL_METRICS, first.tasks)
    curves = paths.LOSS_CURVE, paths.VALIDATION_CURVE
    for curve, copy in zip(first.curves, curves, strict=True):
        shutil.copyfile(curve, copy)
    content = language_model.content(scored, shared, p.run)
    content |= {"gates": verdict, "model": manifests[first.entry.folder]}
    pages.write(paths.REPORT, templates / "report.html", **content)
    more = {"lm_eval": first.tasks, "speed": first.speed["metrics"]}
    wandb_logging.conclude(params.wandb(Params), curves, metrics | more)
    pages.announce(content, ", ".join(map(str, manifests)), paths.REPORT)


if __name__ == "__main__":
    running.run(main)
