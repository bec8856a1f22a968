"""Puts the deliverable together: the tuned export and its model card."""

from stages.core import params, paths, running
from stages.core.evaluation import gates
from stages.core.pipeline import artifacts, pins
from stages.core.report import diagnosis, model_card, results, summary

PARAMS = "model lr seed data chat teacher rotate compress finetune export.device gates"
_RECIPE = "model lr seed data chat teacher rotate compress finetune"


def main() -> None:
    p = params.load()
    recipe = model_card.recipe(**{name: getattr(p, name) for name in _RECIPE.split()})
    recipe["chat.system"] = artifacts.read_manifest(paths.PREFLIGHT)["chat"]["system"]
    recipe["export.device"] = p.export.device
    metrics = results.gather()
    facts = artifacts.link(paths.TUNED_MODEL, paths.MODEL)
    base = model_card.write(
        paths.MODEL,
        paths.CARD_TEMPLATE,
        pins.read(paths.MODEL_PIN),
        recipe,
        gates=gates.described(gates.apply(p.gates, metrics, recipe, {})),
        table=summary.table(metrics),
        kinds=summary.by_kind(metrics),
        calibration=diagnosis.of_calibration(artifacts.read_manifest(paths.CALIBRATION)),
        kl_against=metrics["kl_against"],
        sees="tower_bytes" in facts,
        continuous_batching=facts.get("continuous_batching", True),
        task=summary.task(metrics, artifacts.read_manifest(paths.LM_EVAL)["metrics"]),
    )
    artifacts.write_manifest(paths.MODEL, **facts, base=base, recipe=recipe)


if __name__ == "__main__":
    running.run(main)
