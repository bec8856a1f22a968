"""Distils the teacher into the student, and keeps the best state."""

from contextlib import closing

from stages.core import (
    allocator,
    artifacts,
    batches,
    compressed,
    errors,
    examples,
    heads,
    models,
    params,
    paths,
    pins,
    selecting,
    targets,
    trainer,
)
from stages.core.distillation import Distillation
from stages.core.history import History
from stages.core.student import Student


def main() -> None:
    p = params.load()
    where = models.placement(p.runtime)
    print(f"training on {where.device} in {where.dtype}")
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    student = Student(models.load(checkpoint), compressed.read(paths.COMPRESSED), where)

    parts = {part: examples.read(paths.TOKENS, part) for part in ("train", "validation")}
    head = heads.of_model(student.model, batches.collate(parts["train"], [0], where.device))
    teacher_head = targets.read_head(paths.TEACHER, where.device)
    training, validation = (
        trainer.Task(one, Distillation(head, teacher_head, targets.read(paths.TEACHER, part, one)))
        for part, one in parts.items()
    )
    similarity = selecting.similarity_measure(paths.SELECTION, checkpoint)

    frozen = p.finetune.frozen_share
    if frozen == "auto":  # A code that flips undoes what GPTQ did to make up for its error.
        frozen = float(artifacts.read_manifest(paths.COMPRESSED).get("init") == "gptq")

    if where.device.type == "cpu":
        allocator.keep_freed_memory()
    with closing(History(paths.LOSS_CURVE, paths.VALIDATION_CURVE)) as history:
        best = trainer.train(
            student, training, validation, p.finetune, p.lr, p.seed, history, similarity, frozen
        )
    compressed.write_state(paths.TUNED, best.state, epoch=best.epoch, validation=best.scores)
    kept = f"the state after epoch {best.epoch}" if best.epoch else "the untuned state"
    print(f"kept {kept}, the best by {p.finetune.select_by}")


if __name__ == "__main__":
    errors.run(main)
