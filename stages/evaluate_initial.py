"""Scores the untuned export, once for a whole sweep."""

from stages.core import errors, evaluation, models, params, paths


def main() -> None:
    p = params.load()
    where = models.placement(p.runtime)
    evaluation.evaluate(paths.INITIAL_EVALUATION, paths.INITIAL_MODEL, p.wwb, p.evaluate, where)


if __name__ == "__main__":
    errors.run(main)
