"""Puts the deliverable together: the export and its model card."""

from stages.core import params, paths, running
from stages.core.embedding import report, verdict
from stages.core.embedding.settings import Params
from stages.core.evaluation import gates
from stages.core.pipeline import artifacts, pins
from stages.core.report import model_card

PARAMS = "model lr seed data prompts lora finetune evaluate export gates"


def main() -> None:
    p = params.load_as(Params)
    recipe = model_card.recipe(**{n: getattr(p, n) for n in PARAMS.split() if n != "gates"})
    metrics = report.gather()
    outcome = gates.described(verdict.apply(p.gates, metrics, recipe))
    facts = artifacts.link(paths.TUNED_MODEL, paths.MODEL)
    pin, template = pins.read(paths.MODEL_PIN), paths.EMBEDDING_CARD_TEMPLATE
    made = model_card.making(["embed.finetune", "embed.export_tuned"], params.load_all(Params))
    base = model_card.write(
        paths.MODEL,
        template,
        pin,
        paths.NOTICES,
        recipe,
        made,
        gates=outcome,
        table=report.table(metrics),
        **facts,
    )
    artifacts.write_manifest(paths.MODEL, **facts, base=base, recipe=recipe)


if __name__ == "__main__":
    running.run(main)
