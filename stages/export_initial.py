"""Exports the untuned student, once for a whole sweep."""

from stages.core.base import paths, pins
from stages.core.data import examples
from stages.core.export import verification
from stages.core.quant import artifact
from stages.core.runner import stage


def main() -> None:
    verification.export(
        paths.INITIAL_MODEL,
        pins.fetch(pins.read(paths.MODEL_PIN)),
        artifact.read(paths.COMPRESSED),
        examples.read(paths.TOKENS, "validation"),
    )


if __name__ == "__main__":
    stage.run(main)
