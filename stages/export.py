"""Puts the deliverable together: the tuned export and its model card."""

from stages.core import artifacts, cards, params, paths, pins, running, scores


def main() -> None:
    p = params.load()
    recipe = cards.recipe(
        model=p.model,
        lr=p.lr,
        seed=p.seed,
        data=p.data,
        teacher=p.teacher,
        rotate=p.rotate,
        compress=p.compress,
        finetune=p.finetune,
    )
    metrics = scores.gather(paths.EVALUATION, paths.INITIAL_EVALUATION, paths.TEACHER_PIN)
    facts = artifacts.link(paths.TUNED_MODEL, paths.MODEL)
    base = cards.write(
        paths.MODEL,
        paths.CARD_TEMPLATE,
        pins.read(paths.MODEL_PIN),
        recipe,
        table=scores.table(metrics),
        kl_against=metrics["kl_against"],
        tasks=artifacts.read_manifest(paths.LM_EVAL)["metrics"],
    )
    artifacts.write_manifest(paths.MODEL, **facts, base=base, recipe=recipe)


if __name__ == "__main__":
    running.run(main)
