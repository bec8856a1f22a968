"""Learns on unrounded weights, and then rounds the result with GPTQ.

Three parts keep their unfinished work apart: the float training, the rounding, and the training
with frozen codes. A resumed run passes quickly through those that it has finished.
"""

from functools import partial
from pathlib import Path

import torch

from stages.core import paths
from stages.core.base import artifacts, digests, pins, resuming
from stages.core.data import batches, examples
from stages.core.model import blocks, devices, loading, streaming, tuned_float
from stages.core.quant import artifact, compression, conversion, planning
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.fq_state import Compressed
from stages.core.quant.settings import Compress
from stages.core.train import loop
from stages.core.train.checkpoints import Checkpoints
from stages.core.train.job import Job, Outcome
from stages.core.train.learner import Learner
from stages.core.train.student import Student


@torch.no_grad()
def can_round(checkpoint: Path) -> bool:
    """Whether GPTQ can take the model, which is better known before the training than after."""
    first = batches.collate(examples.read(paths.TOKENS, "train"), [0], devices.CPU.device)
    return blocks.form_a_chain(streaming.stream(loading.load_mapped(checkpoint)), first)


def run(job: Job, saved: Checkpoints, rounding: Compress) -> Outcome:
    """Returns the best state that can be exported, and keeps the tuned float model beside it."""
    job.history.labels = {"rounded": 1}
    untuned = job.validate(_student(job, conversion.read(paths.COMPRESSED), learns=False))
    devices.free_memory()

    job.history.labels = {"rounded": 0}
    epoch = _learn_unrounded(job, saved.within(saved.subfolder("float")))
    devices.free_memory()

    # On a GPU, training again may end elsewhere. The work that follows belongs to one adapter.
    name = digests.of(paths.ADAPTER)[-16:] if job.ranks.leads else ""
    work = saved.subfolder(job.ranks.broadcast(name))
    source = compression.result_in(work / "rounding") if epoch else paths.COMPRESSED
    if epoch:
        job.ranks.on_leader(partial(_round, job, rounding, work / "rounding"))
        devices.free_memory()

    job.history.labels = {"rounded": 1}
    start = conversion.read(source)
    student = _student(job, start, learns=bool(job.frozen_share))
    best = job.train(student, saved.within(work / "frozen"), phases=(True,))
    del student
    if loop.merit(best.scores) <= loop.merit(untuned):
        return Outcome(0, untuned, QuantizedModel())

    changes, whole = QuantizedModel(), bool(epoch)
    if job.ranks.leads and whole:
        changes = artifact.read(source)
    if job.ranks.leads and best.state.weights:  # Frozen codes have learned since the rounding.
        changes |= conversion.changes(start, best.state, loading.load_mapped(job.checkpoint))
        epoch = best.epoch
    return Outcome(epoch, best.scores, changes, whole)


def _learn_unrounded(job: Job, saved: Checkpoints) -> int:
    """Stores the best float state, unless it is the untuned one. Returns its epoch."""
    original = Compressed({}, {}, {}, {})  # It is not rotated, so the adapter fits the checkpoint.
    learner: Learner
    if job.settings.trainable == "full":
        learner = Student(loading.load_mapped(job.checkpoint), original, job.where, job.ranks, True)
    else:
        learner = job.float_lora(original)
    best = job.train(learner, saved, phases=(False,))
    if job.ranks.leads:
        tuned, base = best.state.weights if best.epoch else {}, pins.read(paths.MODEL_PIN)
        tuned_float.write(
            paths.ADAPTER, tuned, base, rerounded=bool(tuned), aim=job.settings.aim.metric
        )
    return best.epoch


def _round(job: Job, rounding: Compress, work: Path) -> None:
    model = loading.load_mapped(job.checkpoint)
    device = (devices.CPU if rounding.device == "cpu" else job.where).device
    weights = job.rotate(model, tuned_float.replacements(paths.ADAPTER, model, device))
    calibration = examples.read(paths.TOKENS, "train")
    settings = rounding.model_copy(update={"init": "gptq"})
    print("rounding the tuned float model")
    in_format_2 = artifacts.format_of(paths.COMPRESSED) == artifact.FORMAT
    planned = planning.read_schemes(paths.COMPRESSED / artifacts.MANIFEST) if in_format_2 else None
    compression.quantize(
        model, weights, calibration, settings, job.seed, device, resuming.reopened(work), planned
    )


def _student(job: Job, start: Compressed, learns: bool) -> Student:
    on_the_fly = job.settings.gradient_checkpointing or not learns
    return Student(
        loading.load_mapped(job.checkpoint), start, job.where, job.ranks, False, on_the_fly
    )
