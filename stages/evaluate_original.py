"""Runs the float model on the test data, once for both evaluations and for a whole sweep."""

from stages.core.base import paths
from stages.core.base.settings import Runtime
from stages.core.runner import gpus, params, stage
from stages.core.scoring import original


def main() -> None:
    p = params.load()
    original.write(paths.ORIGINAL_EVALUATION, gpus.placement(Runtime(device=p.runtime.device)))


if __name__ == "__main__":
    stage.run(main, "Lower data.seqlen.")
