"""Scores the tuned export."""

from stages.core.base import paths
from stages.core.model import devices
from stages.core.runner import params, stage
from stages.core.scoring import evaluation


def main() -> None:
    p = params.load()
    where = devices.placement(p.runtime)
    evaluation.evaluate(
        paths.EVALUATION, paths.TUNED_MODEL, p.wwb, p.evaluate, where, paths.ADAPTER
    )


if __name__ == "__main__":
    stage.run(main, "Lower wwb.batch_size, wwb.max_new_tokens or data.seqlen.")
