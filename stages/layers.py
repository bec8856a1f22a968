"""Measures the error of each block of the untuned and the tuned student, for the report."""

from stages.core import (
    artifacts,
    batches,
    compressed,
    drift,
    examples,
    models,
    paths,
    pins,
    rotations,
    running,
)
from stages.core.student import Student

_SEQUENCES, _TOKENS = 4, 256


def main() -> None:
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    test = examples.read(paths.TOKENS, "test")
    chosen = batches.in_order(test, range(min(_SEQUENCES, len(test))), 1, models.CPU.device)
    sequences = [batch.tokens[:, :_TOKENS] for batch in chosen]
    rotated = artifacts.read_manifest(paths.ROTATION)["method"] != "none"
    turn = rotations.read(paths.ROTATION)[rotations.R1] if rotated else None
    expected = drift.trace(models.load(checkpoint), sequences, turn)
    found = {}
    for name, tuned in {"untuned": None, "tuned": paths.TUNED}.items():
        state = compressed.read(paths.COMPRESSED, tuned)
        student = Student(models.load(checkpoint), state).model
        found[name] = drift.errors(student, sequences, expected)
        del student, state
    artifacts.write_manifest(paths.LAYERS, **found)


if __name__ == "__main__":
    running.run(main)
