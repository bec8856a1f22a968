"""Tunes the student, and keeps the best state. After an interruption it goes on where it was."""

from functools import partial

from stages.core import params, paths, running
from stages.core.base import artifacts, pins
from stages.core.data import examples
from stages.core.distributed import world_size
from stages.core.distributed.ranks import Ranks
from stages.core.model import devices
from stages.core.quant import artifact, formats
from stages.core.rotation import fusion
from stages.core.runner import torchrun
from stages.core.runner.settings import Params
from stages.core.scoring import selection
from stages.core.train import session, tuning
from stages.core.train.learners import Learners
from stages.core.train.phases import Phases

PARAMS = "lr seed runtime compress finetune selection.batch_size"


def main() -> None:
    inputs = running.inputs("finetune")
    p = params.load()
    work, sharded = partial(_tune, inputs, p), p.finetune.sharding == "fsdp"
    torchrun.run("finetune", work, p.finetune.processes, sharded, p.runtime)


def _tune(inputs: running.Inputs, p: Params, where: devices.Placement, ranks: Ranks) -> None:
    settings, model = p.finetune, pins.read(paths.MODEL_PIN)
    world_size.require_even_split("finetune.batch_size", settings.batch_size, ranks.count)
    start = formats.read(checkpoint := pins.fetch(model), paths.COMPRESSED)
    rotate = partial(fusion.stored_replacements, paths.ROTATION)
    learners = Learners(model, rotate, settings, p.compress, p.seed, where, ranks)
    route = tuning.choose_route(start, learners, pins.read(paths.TEACHER_PIN) != model)
    skipped = _skipped(settings.batch_size) if route.refines and settings.skip_calibrated else 0
    measure = selection.similarity_measure(paths.SELECTION, checkpoint, p.selection.batch_size)

    curves, tracker = (paths.LOSS_CURVE, paths.VALIDATION_CURVE), params.wandb(Params)
    with session.run(inputs, settings, curves, where, ranks, tracker) as (saved, history):
        phases = Phases(settings, p.lr, p.seed, route.frozen_share, skipped, measure, history)
        best = tuning.run(route, start, learners, phases, saved)
        if ranks.leads:
            notes = {"epoch": best.epoch, "validation": best.scores, "whole": best.whole}
            artifact.write(paths.TUNED, best.changes, **notes)
    kept = f"the state after epoch {best.epoch}" if best.epoch else "the untuned state"
    print(f"kept {kept}, the best by {settings.select_by}")


def _skipped(batch_size: int) -> int:
    """Returns how many training sequences to leave out: none, unless a whole batch remains."""
    count = len(examples.read(paths.TOKENS, "train"))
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
