"""Tunes the student, and keeps the best state. After an interruption it goes on where it was."""

from contextlib import closing
from dataclasses import replace
from importlib.metadata import version

from stages.core import (
    allocator,
    artifacts,
    batches,
    checkpoints,
    compressed,
    examples,
    heads,
    models,
    params,
    paths,
    pins,
    running,
    selecting,
    targets,
    trainer,
)
from stages.core.distillation import Distillation
from stages.core.history import History
from stages.core.schema import Finetune
from stages.core.student import Student
from stages.core.supervision import Supervision


def main() -> None:
    inputs = running.inputs("finetune")
    p = params.load()
    where = models.placement(p.runtime)
    print(f"training on {where.device} in {where.dtype}")
    for folder in (paths.TOKENS, paths.TEACHER, paths.COMPRESSED, paths.SELECTION):
        artifacts.read_manifest(folder)
    name = inputs.fingerprint(str(where), *map(version, ("torch", "transformers", "nncf")))

    with checkpoints.claimed(paths.checkpoints(), name, p.finetune.checkpoint_seconds) as saved:
        checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
        student = Student(models.load(checkpoint), compressed.read(paths.COMPRESSED), where)
        training, validation = _tasks(student, p.finetune)
        similarity = selecting.similarity_measure(paths.SELECTION, checkpoint)
        if where.device.type == "cpu":
            allocator.keep_freed_memory()
        with closing(History(paths.LOSS_CURVE, paths.VALIDATION_CURVE)) as history:
            best = trainer.train(
                student,
                training,
                validation,
                p.finetune,
                p.lr,
                p.seed,
                history,
                similarity,
                _frozen_share(p.finetune),
                saved,
            )
        compressed.write_state(paths.TUNED, best.state, epoch=best.epoch, validation=best.scores)
        inputs.require_unchanged()  # If this fails, undoing the edit finds the finished run.
        saved.discard()
    kept = f"the state after epoch {best.epoch}" if best.epoch else "the untuned state"
    print(f"kept {kept}, the best by {p.finetune.select_by}")


def _tasks(student: Student, settings: Finetune) -> list[trainer.Task]:
    """For training, and for validation."""
    device = student.model.device
    parts = {part: examples.read(paths.TOKENS, part) for part in ("train", "validation")}
    head = heads.of_model(student.model, batches.collate(parts["train"], [0], device))
    if settings.objective == "sft":
        objective = Supervision(head)
        return [trainer.Task(replace(one, predicting=True), objective) for one in parts.values()]
    teacher_head = targets.read_head(paths.TEACHER, device)
    return [
        trainer.Task(one, Distillation(head, teacher_head, targets.read(paths.TEACHER, part, one)))
        for part, one in parts.items()
    ]


def _frozen_share(settings: Finetune) -> float:
    if settings.frozen_share != "auto":
        return settings.frozen_share
    if artifacts.read_manifest(paths.COMPRESSED).get("init") != "gptq":
        return 0.0
    # A code that flips undoes what GPTQ did to make up for its error. Only something new to learn
    # is worth that.
    return 0.5 if settings.objective == "sft" else 1.0


if __name__ == "__main__":
    running.run(
        main,
        "Lower finetune.microbatch_size, set finetune.gradient_checkpointing to true, "
        "or lower data.seqlen or compress.lora_rank.",
    )
