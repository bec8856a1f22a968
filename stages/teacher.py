"""Caches the float model's last hidden states and its head, so that tuning never runs it."""

from stages.core import errors, examples, models, params, paths, pins, targets


def main() -> None:
    p = params.load()
    settings = p.teacher
    teacher = models.load(pins.fetch(pins.read(paths.MODEL_PIN)), models.placement(p.runtime))
    parts = {part: examples.read(paths.TOKENS, part) for part in ("train", "validation")}
    targets.write(paths.TEACHER, teacher, parts, settings.batch_size)


if __name__ == "__main__":
    errors.run(main)
