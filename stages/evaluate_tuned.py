"""Scores the tuned export."""

from stages.core import evaluation, models, params, paths, running


def main() -> None:
    p = params.load()
    where = models.placement(p.runtime)
    evaluation.evaluate(paths.EVALUATION, paths.TUNED_MODEL, p.wwb, p.evaluate, where)


if __name__ == "__main__":
    running.run(main, "Lower wwb.batch_size, wwb.max_new_tokens or data.seqlen.")
