"""Tunes one format's rounded model, and keeps the best state. After an interruption it goes on."""

import shutil
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from stages.core import params, paths, running
from stages.core.formats.format import Format
from stages.core.pipeline import artifacts
from stages.core.pipeline.settings import Params

PARAMS = (
    "lr seed runtime run compress.lora_rank finetune selection.batch_size teacher.batch_size "
    "teacher.sharding"
)
PARTS = "grids"


def main() -> None:
    inputs, entry, p = running.inputs(), running.entry(), params.load()
    if not p.run.tunes_rounded:  # Either `tune_float` has taken every step, or there are none.
        _leave_untuned(entry, p)
        return
    from stages.core.pipeline import torchrun

    work, sharded = partial(_tune, inputs, entry, p), p.finetune.sharding == "fsdp"
    torchrun.run(inputs.stage, work, p.finetune.processes, sharded, p.runtime)


def _leave_untuned(entry: Format, p: Params) -> None:
    """The curves are those of the tuning in float, if there was any."""
    artifacts.read_manifest(paths.ADAPTER)
    artifacts.clear(folder := paths.TUNED / entry.name)
    curves = zip(artifacts.curves_in(paths.ADAPTER), artifacts.curves_in(folder), strict=True)
    for curve, copy in curves:
        if p.run.tunes_in_float:
            shutil.copyfile(curve, copy)
        else:
            copy.write_text(artifacts.EMPTY_CURVE)
    artifacts.write_manifest(folder, format=artifacts.QUANTIZED, epoch=0, schemes={})


def _tune(inputs: running.Inputs, entry: Format, p: Params, where: Any, ranks: Any) -> None:
    from stages.core.data import served
    from stages.core.evaluation import answers
    from stages.core.model import loading
    from stages.core.pipeline import checks
    from stages.core.quant import artifact, layouts, migration
    from stages.core.quant.rotation import fusion
    from stages.core.train import objectives, refining, session, tuning
    from stages.core.train.phases import Phases

    settings, run, model = p.finetune, p.run, served.read(paths.PREFLIGHT, paths.MODEL_PIN)
    compressed, folder = paths.COMPRESSED / entry.name, paths.TUNED / entry.name
    checks.require_even_split("finetune.batch_size", settings.batch_size, ranks.count)
    codes = migration.read(model.checkpoint, compressed, None, entry.grids.grid)
    init = artifacts.read_manifest(compressed).get("init", "")
    refines = init == "gptq" and not run.learns and not run.tunes_in_float
    mapped = partial(loading.load_mapped, model.checkpoint)
    source = fusion.source(paths.ADAPTER, paths.ROTATION, where.device)
    rank, narrows = p.compress.lora_rank, entry.narrows_vectors
    start = tuning.Start(codes, init, rank, run.tunes_in_float, refines, mapped, source, narrows)

    is_adaptable = settings.trainable == "full" or any(
        map(layouts.is_tuned, codes.schemes().values())
    )
    # Where the codes cannot change, only the scales, norms and biases learn.
    keeps_share = run.tunes_in_float or (entry.follows_compress and is_adaptable)
    frozen_share = run.frozen_share if keeps_share else 1.0
    data, lr = objectives.read_data(paths.TOKENS, paths.TEACHER), p.lr
    teaching: AbstractContextManager[objectives.Data] = nullcontext(data)
    skipped = 0
    if refines:
        effort = refining.effort(codes.applied_to(mapped()), codes)
        if not (settings := effort.applied_to(settings)).epochs:
            ranks.on_leader(partial(_leave_untuned, entry, p))
            return
        lr *= effort.rate_factor
        more, skipped = effort.text(data.train, paths.CALIBRATION, settings)
        if more:
            data = replace(data, train=more)
            teaching = refining.taught(data, model.checkpoint, p.teacher, where, ranks, inputs)
    measure = answers.similarity_measure(
        paths.SELECTION, paths.SELECTION_ENCODER_PIN, model, p.selection.batch_size
    )
    ranks.on_leader(partial(artifacts.clear, folder))
    curves, tracker = artifacts.curves_in(folder), params.wandb(Params)
    with (
        teaching as data,
        session.run(inputs, settings, curves, where, ranks, tracker) as (saved, history),
    ):
        if run.tunes_in_float:
            history.replay(*artifacts.curves_in(paths.ADAPTER))
            history.labels = {"rounded": 1}
        phases = Phases(data, settings, lr, p.seed, frozen_share, skipped, measure, history)
        best = tuning.run(start, phases, saved, where, ranks)
        if ranks.leads:
            artifact.write(folder, best.state, epoch=best.epoch, validation=best.scores)
    print(history.outcome(best.epoch))


if __name__ == "__main__":
    running.run(
        main,
        "Lower data.seqlen or compress.lora_rank, or with several GPUs set finetune.sharding to "
        "fsdp and finetune.microbatch_size to 1.",
    )
