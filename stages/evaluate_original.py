"""Runs the float model on the test data, once for both evaluations and for a whole sweep."""

from stages.core import params, paths, running
from stages.core.base.settings import Runtime
from stages.core.runner import gpus
from stages.core.scoring import original

PARAMS = "runtime.device"


def main() -> None:
    p = params.load()
    original.write(paths.ORIGINAL_EVALUATION, gpus.placement(Runtime(device=p.runtime.device)))


if __name__ == "__main__":
    running.run(main, "Lower data.seqlen.")
