"""Tunes the model as `compress` left it: through its fake quantizers, or in float."""

from stages.core import paths
from stages.core.base import pins
from stages.core.model import devices, loading, tuned_float
from stages.core.quant import conversion
from stages.core.quant.artifact import QuantizedModel
from stages.core.train.checkpoints import Checkpoints
from stages.core.train.job import Job, Outcome
from stages.core.train.learner import Learner
from stages.core.train.student import Student


def run(job: Job, saved: Checkpoints) -> Outcome:
    """Returns the best state. The adapter of a float model that is not rotated is kept as well."""
    model, full = loading.load_mapped(job.checkpoint), job.settings.trainable == "full"
    rotated = job.rotate(model, {})
    start, is_rotated = conversion.for_tuning(paths.COMPRESSED, model, rotated, full), bool(rotated)
    student: Learner
    if plain_lora := not start.layouts and not full:
        student = job.float_lora(start)
    else:
        on_the_fly = job.settings.gradient_checkpointing or not job.settings.epochs
        student = Student(model, start, job.where, job.ranks, full, on_the_fly)
    del model, rotated
    best = job.train(student, saved)
    del student

    changes, adapter = QuantizedModel(), {}
    if job.ranks.leads and best.epoch and plain_lora:
        from stages.core.train.trainable import peft_lora  # PEFT takes seconds to import

        model = job.float_model(start, devices.CPU)
        changes = QuantizedModel(weights=peft_lora.merged(model, job.lora_rank, best.state.weights))
        adapter = {} if is_rotated else best.state.weights
    elif job.ranks.leads and best.epoch:
        changes = conversion.changes(start, best.state, loading.load_mapped(job.checkpoint))
    if job.ranks.leads:
        tuned_float.write(paths.ADAPTER, adapter, pins.read(paths.MODEL_PIN))
    return Outcome(best.epoch, best.scores, changes)
