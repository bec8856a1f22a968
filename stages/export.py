"""Exports the tuned student: OpenVINO IR with 4-bit weights, and its tokenizer."""

from stages.core import compressed, examples, exporting, paths, pins, running


def main() -> None:
    exporting.export(
        paths.MODEL,
        pins.fetch(pins.read(paths.MODEL_PIN)),
        compressed.read(paths.COMPRESSED, tuned=paths.TUNED),
        examples.read(paths.TOKENS, "validation"),
    )


if __name__ == "__main__":
    running.run(main)
