"""Scores the tuned export."""

from stages.core import params, paths, running
from stages.core.base.settings import Runtime
from stages.core.model import devices, tuned_float
from stages.core.runner import gpus
from stages.core.scoring import evaluation

PARAMS = "runtime.device chat wwb evaluate"


def main() -> None:
    p = params.load()
    runs_in_torch = tuned_float.notes(paths.ADAPTER).get("rerounded")
    where = gpus.placement(Runtime(device=p.runtime.device)) if runs_in_torch else devices.CPU
    evaluation.evaluate(
        paths.EVALUATION, paths.TUNED_MODEL, p.wwb, p.evaluate, where, paths.ADAPTER, p.chat
    )


if __name__ == "__main__":
    running.run(main, "Lower wwb.batch_size, wwb.max_new_tokens or data.seqlen.")
