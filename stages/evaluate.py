"""Scores the tuned export, and sets the untuned and the float model's figures beside it."""

from stages.core import artifacts, errors, evaluation, examples, models, params, paths, pins


def main() -> None:
    p = params.load()
    initial = artifacts.read_manifest(paths.INITIAL_EVALUATION)
    tuned = evaluation.evaluate(
        paths.EVALUATION,
        paths.MODEL,
        pins.fetch(pins.read(paths.MODEL_PIN)),
        examples.read(paths.TOKENS, "test"),
        paths.REFERENCES,
        pins.fetch(pins.read(paths.WWB_ENCODER_PIN)),
        p.wwb,
        p.evaluate,
        models.placement(p.runtime),
    )
    beside = {"initial": initial["metrics"], "original": tuned["original"]}
    artifacts.write_json(paths.EVAL_METRICS, tuned["metrics"] | beside)


if __name__ == "__main__":
    errors.run(main)
