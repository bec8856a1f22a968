"""Puts the deliverable together: the export and its model card."""

from stages.core import artifacts, cards, params, paths, pins, running
from stages.core.embedding import paths as own
from stages.core.embedding import report, schema


def main() -> None:
    p = params.load_as(schema.Params)
    recipe = cards.recipe(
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
        report.gather(paths.EVALUATION, own.ADAPTER_EVALUATION, paths.INITIAL_EVALUATION)
    )
    facts = artifacts.link(paths.TUNED_MODEL, paths.MODEL)
    pin = pins.read(paths.MODEL_PIN)
    base = cards.write(paths.MODEL, own.EMBEDDING_CARD_TEMPLATE, pin, recipe, table=table, **facts)
    artifacts.write_manifest(paths.MODEL, **facts, base=base, recipe=recipe)


if __name__ == "__main__":
    running.run(main)
