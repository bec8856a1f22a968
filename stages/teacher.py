"""Caches the float model's last hidden states and its head, so that tuning never runs it."""

from stages.core import artifacts, disk, examples, params, paths, pins, running


def main() -> None:
    p = params.load()
    if p.finetune.objective == "sft":
        artifacts.write_manifest(paths.TEACHER, enabled=False)
        return
    settings = p.teacher
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    parts = {part: examples.read(paths.TOKENS, part) for part in ("train", "validation")}
    disk.require_room_for_teacher(checkpoint, sum(int(one.scored.sum()) for one in parts.values()))

    from stages.core import models, targets

    teacher = models.load(checkpoint, models.placement(p.runtime))
    targets.write(paths.TEACHER, teacher, parts, settings.batch_size)


if __name__ == "__main__":
    running.run(main, "Lower teacher.batch_size or data.seqlen.")
