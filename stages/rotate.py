"""Finds the rotations that `compress` merges into the weights, or writes a marker."""

from functools import partial

from stages.core import artifacts, params, paths, pins, running


def main() -> None:
    inputs = running.inputs("rotate")
    p = params.load()
    settings = p.rotate
    if settings.method == "none":
        artifacts.write_manifest(paths.ROTATION, method=settings.method)
        return

    from stages.core import launching, models, rotating

    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    grouping = p.compress.group_size, p.compress.mode == "int4_sym"
    job = rotating.Job(checkpoint, settings, p.seed, p.finetune.objective, *grouping)
    if settings.method == "hadamard":
        rotating.draw(job, models.placement(p.runtime).device)
    else:
        launching.run("rotate", partial(rotating.learn, job, inputs), *params.ranks(), p.runtime)


if __name__ == "__main__":
    running.run(
        main,
        "Lower rotate.microbatch_size, set rotate.gradient_checkpointing to true, lower "
        "data.seqlen, or with several GPUs set finetune.sharding to fsdp.",
    )
