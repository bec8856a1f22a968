"""Scores the export as it was rounded, before `finetune`."""

from stages.core import params, paths, running
from stages.core.evaluation import evaluation

PARAMS = "wwb evaluate"


def main() -> None:
    p = params.load()
    evaluation.evaluate(paths.INITIAL_EVALUATION, paths.INITIAL_MODEL, p.wwb, p.evaluate)


if __name__ == "__main__":
    running.run(main, "Lower wwb.batch_size, wwb.max_new_tokens or data.seqlen.")
