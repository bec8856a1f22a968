"""Puts the deliverable together: the export and its model card."""

from stages.core import params, paths, running
from stages.core.base import artifacts, pins
from stages.core.embedding import report
from stages.core.embedding.settings import Params
from stages.core.reporting import model_card

PARAMS = "model lr seed data prompts lora finetune evaluate export"


def main() -> None:
    p = params.load_as(Params)
    recipe = model_card.recipe(
        model=p.model,
        lr=p.lr,
        seed=p.seed,
        data=p.data,
        prompts=p.prompts,
        lora=p.lora,
        finetune=p.finetune,
        evaluate=p.evaluate,
        export=p.export,
    )
    table = report.table(
        report.gather(paths.EVALUATION, paths.ADAPTER_EVALUATION, paths.INITIAL_EVALUATION)
    )
    facts = artifacts.link(paths.TUNED_MODEL, paths.MODEL)
    pin = pins.read(paths.MODEL_PIN)
    base = model_card.write(
        paths.MODEL, paths.EMBEDDING_CARD_TEMPLATE, pin, recipe, table=table, **facts
    )
    artifacts.write_manifest(paths.MODEL, **facts, base=base, recipe=recipe)


if __name__ == "__main__":
    running.run(main)
