"""Finds the rotations that `compress` merges into the weights, or writes a marker."""

from functools import partial

from stages.core import params, paths, running
from stages.core.pipeline import artifacts, pins

PARAMS = (
    "seed runtime rotate compress.mode compress.group_size finetune.processes finetune.sharding"
)


def main() -> None:
    inputs = running.inputs()
    p = params.load()
    settings = p.rotate
    if settings.method == "none":
        artifacts.write_manifest(paths.ROTATION, method=settings.method)
        return

    from stages.core.pipeline import gpus, torchrun
    from stages.core.quant.rotation import spinquant
    from stages.core.train import objectives

    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    grouping = p.compress.group_size, p.compress.mode == "int4_sym"
    data = objectives.read_data(paths.TOKENS, paths.TEACHER)
    job = spinquant.Job(checkpoint, settings, p.seed, data, *grouping, paths.ROTATION)
    if settings.method == "hadamard":
        spinquant.draw(job, gpus.placement(p.runtime).device)
    else:
        work, sharded = partial(spinquant.learn, job, inputs), p.finetune.sharding == "fsdp"
        torchrun.run("rotate", work, p.finetune.processes, sharded, p.runtime)


if __name__ == "__main__":
    running.run(
        main,
        "Lower rotate.microbatch_size, set rotate.gradient_checkpointing to true, lower "
        "data.seqlen, or with several GPUs set finetune.sharding to fsdp.",
    )
