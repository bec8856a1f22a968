"""Scores the untuned export, once for a whole sweep."""

from stages.core.base import paths
from stages.core.model import devices
from stages.core.runner import params, stage
from stages.core.scoring import evaluation


def main() -> None:
    p = params.load()
    evaluation.evaluate(
        paths.INITIAL_EVALUATION, paths.INITIAL_MODEL, p.wwb, p.evaluate, devices.CPU, chat=p.chat
    )


if __name__ == "__main__":
    stage.run(main, "Lower wwb.batch_size, wwb.max_new_tokens or data.seqlen.")
