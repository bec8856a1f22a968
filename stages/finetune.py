"""Tunes the rounded model, and keeps the best state. After an interruption it goes on."""

import shutil
from functools import partial
from typing import Any

from stages.core import params, paths, running
from stages.core.pipeline import artifacts, curve_files, pins
from stages.core.pipeline.settings import Params

PARAMS = "lr seed runtime compress.lora_rank finetune selection.batch_size route has_other_teacher"
_CURVES = paths.LOSS_CURVE, paths.VALIDATION_CURVE


def main() -> None:
    inputs = running.inputs("finetune")
    p = params.load()
    if p.route.in_float and not p.route.frozen_share:  # `tune_float` has taken every step.
        artifacts.read_manifest(paths.ADAPTER)
        artifacts.clear(paths.TUNED)
        artifacts.write_manifest(paths.TUNED, format=artifacts.QUANTIZED, epoch=0, schemes={})
        paths.LOSS_CURVE.parent.mkdir(exist_ok=True)
        for curve, copy in zip(curve_files.within(paths.ADAPTER), _CURVES, strict=True):
            shutil.copyfile(curve, copy)
        return
    from stages.core.pipeline import torchrun

    work, sharded = partial(_tune, inputs, p), p.finetune.sharding == "fsdp"
    torchrun.run("finetune", work, p.finetune.processes, sharded, p.runtime)


def _tune(inputs: running.Inputs, p: Params, where: Any, ranks: Any) -> None:
    from stages.core.evaluation import selection
    from stages.core.model import loading
    from stages.core.pipeline import world_size
    from stages.core.quant import artifact, layouts, migration
    from stages.core.quant.rotation import fusion
    from stages.core.train import session, tuning
    from stages.core.train.phases import Phases

    settings, checkpoint = p.finetune, pins.fetch(pins.read(paths.MODEL_PIN))
    world_size.require_even_split("finetune.batch_size", settings.batch_size, ranks.count)
    codes = migration.read(checkpoint, paths.COMPRESSED)
    init = artifacts.read_manifest(paths.COMPRESSED).get("init", "")
    mapped = partial(loading.load_mapped, checkpoint)
    rotate = partial(fusion.stored_replacements, paths.ROTATION)
    start = tuning.Start(codes, init, p.compress.lora_rank, mapped, rotate)
    adaptable = any(map(layouts.is_tuned, codes.schemes().values()))
    route = settings.route(init, adaptable, p.has_other_teacher)
    if route.refines and settings.epochs == "auto":
        settings = settings.model_copy(update={"epochs": 1})
    skipped = _skipped(settings.batch_size) if route.refines and settings.skip_calibrated else 0
    measure = selection.similarity_measure(paths.SELECTION, p.selection.batch_size)

    tracker = params.wandb(Params)
    with session.run(inputs, settings, _CURVES, where, ranks, tracker) as (saved, history):
        if route.in_float:
            history.replay(*curve_files.within(paths.ADAPTER))
            history.labels = {"rounded": 1}
        phases = Phases(settings, p.lr, p.seed, route.frozen_share, skipped, measure, history)
        best = tuning.run(route, start, phases, saved, where, ranks)
        if ranks.leads:
            artifact.write(paths.TUNED, best.state, epoch=best.epoch, validation=best.scores)
    print(history.outcome(best.epoch))


def _skipped(batch_size: int) -> int:
    """Returns how many training sequences to leave out: none, unless a whole batch remains."""
    count = artifacts.read_manifest(paths.TOKENS)["parts"]["train"]["examples"]
    calibrated: int = artifacts.read_manifest(paths.CALIBRATION)["own_sequences"]
    if not calibrated or count - calibrated < batch_size:
        return 0
    print(f"tuning on the {count - calibrated} of {count} sequences that calibration did not see")
    return calibrated


if __name__ == "__main__":
    running.run(
        main,
        "Lower finetune.microbatch_size, set finetune.gradient_checkpointing to true, lower "
        "data.seqlen or compress.lora_rank, or with several GPUs set finetune.sharding to fsdp.",
    )
