"""Exports the float model for `speed` to compare with, or writes a marker."""

from stages.core import artifacts, paths, pins, running


def main() -> None:
    artifacts.read_manifest(paths.PREFLIGHT)
    if not artifacts.read_record(paths.SPEED_SETTINGS)["enabled"]:
        artifacts.write_manifest(paths.ORIGINAL_MODEL, enabled=False)
        return

    from stages.core import encoding, ir, models

    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    tokenizer = encoding.load_tokenizer(checkpoint)
    ir.write(paths.ORIGINAL_MODEL, models.load(checkpoint), tokenizer, half=True)
    artifacts.write_manifest(paths.ORIGINAL_MODEL, enabled=True)


if __name__ == "__main__":
    running.run(main, "Set speed.enabled to false.")
