"""Exports the untuned student, once for a whole sweep."""

from stages.core import compressed, examples, exporting, paths, pins, running


def main() -> None:
    exporting.export(
        paths.INITIAL_MODEL,
        pins.fetch(pins.read(paths.MODEL_PIN)),
        compressed.read(paths.COMPRESSED),
        examples.read(paths.TOKENS, "validation"),
    )


if __name__ == "__main__":
    running.run(main)
