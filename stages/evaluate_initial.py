"""Scores the untuned export, once for a whole sweep."""

from stages.core import errors, evaluation, examples, models, params, paths, pins


def main() -> None:
    p = params.load()
    evaluation.evaluate(
        paths.INITIAL_EVALUATION,
        paths.INITIAL_MODEL,
        pins.fetch(pins.read(paths.MODEL_PIN)),
        examples.read(paths.TOKENS, "test"),
        paths.REFERENCES,
        pins.fetch(pins.read(paths.WWB_ENCODER_PIN)),
        p.wwb,
        p.evaluate,
        models.placement(p.runtime),
    )


if __name__ == "__main__":
    errors.run(main)
