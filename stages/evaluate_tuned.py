"""Scores the tuned export, unless `finetune` left it as it was, and it has its scores."""

from stages.core import params, paths, running
from stages.core.pipeline import artifacts

PARAMS = "wwb evaluate"


def main() -> None:
    p = params.load()
    if artifacts.have_same_files(paths.TUNED_MODEL, paths.INITIAL_MODEL):
        scores = artifacts.link(paths.INITIAL_EVALUATION, paths.EVALUATION)
        artifacts.write_manifest(paths.EVALUATION, **scores)
        return

    from stages.core.evaluation import evaluation

    evaluation.evaluate(paths.EVALUATION, paths.TUNED_MODEL, p.wwb, p.evaluate)


if __name__ == "__main__":
    running.run(main, "Lower wwb.batch_size, wwb.max_new_tokens or data.seqlen.")
