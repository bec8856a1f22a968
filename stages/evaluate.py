"""Scores the tuned export, and sets the untuned and the float model's figures beside it."""

from stages.core import artifacts, evaluation, models, params, paths, pins, running


def main() -> None:
    p = params.load()
    initial = artifacts.read_manifest(paths.INITIAL_EVALUATION)
    where = models.placement(p.runtime)
    tuned = evaluation.evaluate(paths.EVALUATION, paths.MODEL, p.wwb, p.evaluate, where)
    beside = {"initial": initial["metrics"], "original": tuned["original"]}
    against = {"kl_against": pins.read(paths.TEACHER_PIN).name}
    artifacts.write_json(paths.EVAL_METRICS, tuned["metrics"] | against | beside)


if __name__ == "__main__":
    running.run(main, "Lower wwb.batch_size, wwb.max_new_tokens or data.seqlen.")
