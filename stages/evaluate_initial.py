"""Scores the untuned export, once for a whole sweep."""

from stages.core import params, paths, running
from stages.core.model import devices
from stages.core.scoring import evaluation

PARAMS = "chat wwb evaluate"


def main() -> None:
    p = params.load()
    evaluation.evaluate(
        paths.INITIAL_EVALUATION, paths.INITIAL_MODEL, p.wwb, p.evaluate, devices.CPU, p.chat
    )


if __name__ == "__main__":
    running.run(main, "Lower wwb.batch_size, wwb.max_new_tokens or data.seqlen.")
