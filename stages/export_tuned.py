"""Exports the tuned student as OpenVINO IR, and a float one as a Hugging Face checkpoint too."""

from stages.core import artifacts, compressed, examples, exporting, paths, pins, running


def main() -> None:
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    tuned = compressed.read(paths.COMPRESSED, tuned=paths.TUNED)
    validation = examples.read(paths.TOKENS, "validation")
    exporting.export(paths.TUNED_MODEL, checkpoint, tuned, validation)
    if tuned.layouts:
        artifacts.write_manifest(paths.FLOAT_MODEL, enabled=False)
    else:
        exporting.save_float(paths.FLOAT_MODEL, checkpoint, tuned)


if __name__ == "__main__":
    running.run(main)
