"""Scores the tuned export, unless it is the untuned one, whose scores it then takes."""

from stages.core import params, paths, running
from stages.core.base import artifacts
from stages.core.base.settings import Runtime

PARAMS = "runtime.device chat wwb evaluate"


def main() -> None:
    p = params.load()
    rerounded = artifacts.read_manifest(paths.ADAPTER).get("rerounded")
    if not rerounded and artifacts.have_same_files(paths.TUNED_MODEL, paths.INITIAL_MODEL):
        scores = artifacts.link(paths.INITIAL_EVALUATION, paths.EVALUATION)
        artifacts.write_manifest(paths.EVALUATION, **scores)
        return

    from stages.core.model import devices
    from stages.core.runner import gpus
    from stages.core.scoring import evaluation

    where = gpus.placement(Runtime(device=p.runtime.device)) if rerounded else devices.CPU
    evaluation.evaluate(
        paths.EVALUATION, paths.TUNED_MODEL, p.wwb, p.evaluate, where, p.chat, paths.ADAPTER
    )


if __name__ == "__main__":
    running.run(main, "Lower wwb.batch_size, wwb.max_new_tokens or data.seqlen.")
