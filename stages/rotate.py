"""Finds the rotations that `compress` merges into the weights, or writes a marker."""

from functools import partial

from stages.core.base import artifacts, paths, pins
from stages.core.runner import params, stage


def main() -> None:
    inputs = stage.inputs("rotate")
    p = params.load()
    settings = p.rotate
    if settings.method == "none":
        artifacts.write_manifest(paths.ROTATION, method=settings.method)
        return

    from stages.core.rotation import spinquant
    from stages.core.runner import gpus, torchrun

    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    grouping = p.compress.group_size, p.compress.mode == "int4_sym"
    job = spinquant.Job(checkpoint, settings, p.seed, p.finetune.objective, *grouping)
    if settings.method == "hadamard":
        spinquant.draw(job, gpus.placement(p.runtime).device)
    else:
        torchrun.run("rotate", partial(spinquant.learn, job, inputs), *params.ranks(), p.runtime)


if __name__ == "__main__":
    stage.run(
        main,
        "Lower rotate.microbatch_size, set rotate.gradient_checkpointing to true, lower "
        "data.seqlen, or with several GPUs set finetune.sharding to fsdp.",
    )
