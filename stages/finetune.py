"""Tunes the student, and keeps the best state. After an interruption it goes on where it was."""

from functools import partial

from stages.core import params, paths, running
from stages.core.base import artifacts, pins
from stages.core.data import examples
from stages.core.distributed import world_size
from stages.core.distributed.ranks import Ranks
from stages.core.errors import UserError
from stages.core.model import devices
from stages.core.quant import artifact
from stages.core.quant.settings import Compress
from stages.core.rotation import fusion
from stages.core.runner import torchrun
from stages.core.runner.settings import Params
from stages.core.scoring import selection
from stages.core.train import in_place, reround, session
from stages.core.train.job import Job
from stages.core.train.settings import Finetune

PARAMS = "lr seed runtime compress finetune selection.batch_size"


def main() -> None:
    inputs = running.inputs("finetune")
    p = params.load()
    for folder in (paths.TOKENS, paths.TEACHER, paths.COMPRESSED, paths.SELECTION):
        artifacts.read_manifest(folder)
    settings = p.finetune
    work = partial(_tune, inputs, settings, p.lr, p.seed, p.compress, p.selection.batch_size)
    torchrun.run("finetune", work, settings.processes, settings.sharding == "fsdp", p.runtime)


def _tune(
    inputs: running.Inputs,
    settings: Finetune,
    lr: float,
    seed: int,
    compress: Compress,
    answers_at_once: int,
    where: devices.Placement,
    ranks: Ranks,
) -> None:
    world_size.require_even_split("finetune.batch_size", settings.batch_size, ranks.count)
    model = pins.read(paths.MODEL_PIN)
    checkpoint, start = pins.fetch(model), artifacts.read_manifest(paths.COMPRESSED)
    quantized = bool(start.get("schemes") or start.get("layouts"))
    after_gptq = quantized and start.get("init") == "gptq"
    learns_anew = settings.aim.learns_anew(pins.read(paths.TEACHER_PIN) != model)
    rerounds = quantized and settings.rerounds(learns_anew)
    if rerounds and not after_gptq and not reround.can_round(checkpoint):
        _do_without_gptq(settings)
        rerounds = False
    # 8-bit weights have no adapters, so without 4-bit ones only the norms and biases can learn.
    bits = {one["bits"] for one in start.get("schemes", {}).values()}
    only_vectors = bits == {8} and settings.trainable == "adapters"
    refines = after_gptq and not learns_anew and not rerounds and settings.skip_calibrated

    curves = paths.LOSS_CURVE, paths.VALIDATION_CURVE
    tracker = params.wandb(Params)
    with session.run(inputs, settings, curves, where, ranks, tracker) as (saved, history):
        # The first release knew only the quantizers, and its checkpoints go on through them.
        rerounds = rerounds and not saved.exist()
        frozen = settings.frozen(after_gptq, learns_anew, rerounds)
        job = Job(
            checkpoint,
            lambda one, tuned: fusion.stored_replacements(paths.ROTATION, one, where.device, tuned),
            settings,
            lr,
            seed,
            compress.lora_rank,
            1.0 if only_vectors and not rerounds else frozen if quantized else 0.0,
            _skipped(compress.calibration_samples, settings.batch_size) if refines else 0,
            selection.similarity_measure(paths.SELECTION, checkpoint, answers_at_once),
            where,
            ranks,
            history,
        )
        best = reround.run(job, saved, compress) if rerounds else in_place.run(job, saved)
        if ranks.leads:
            notes = {"epoch": best.epoch, "validation": best.scores, "whole": best.whole}
            artifact.write(paths.TUNED, best.changes, **notes)
    kept = f"the state after epoch {best.epoch}" if best.epoch else "the untuned state"
    print(f"kept {kept}, the best by {settings.select_by}")


def _do_without_gptq(settings: Finetune) -> None:
    cause = "GPTQ cannot run this model's blocks one at a time"
    if settings.absorb == "reround":
        raise UserError(f"{cause}, so it cannot round it again. Set finetune.absorb to quantizer.")
    print(f"{cause}, so it learns through the quantizers")


def _skipped(calibrated: int, batch_size: int) -> int:
    """Returns how many training sequences to leave out: none, unless a whole batch remains."""
    count = len(examples.read(paths.TOKENS, "train"))
    if count - calibrated < batch_size:
        return 0
    print(f"tuning on the {count - calibrated} of {count} sequences that calibration did not see")
    return calibrated


if __name__ == "__main__":
    running.run(
        main,
        "Lower finetune.microbatch_size, set finetune.gradient_checkpointing to true, lower "
        "data.seqlen or compress.lora_rank, or with several GPUs set finetune.sharding to fsdp.",
    )
