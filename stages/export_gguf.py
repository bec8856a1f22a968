"""Writes the tuned model's codes for llama.cpp, or a marker."""

from pathlib import Path

from stages.core.base import artifacts, paths, pins
from stages.core.runner import stage


def main() -> None:
    if not artifacts.read_record(paths.GGUF_SETTINGS)["enabled"]:
        artifacts.clear(paths.GGUF)
        artifacts.write_manifest(paths.GGUF, enabled=False)
        return

    from stages.core.export import gguf_file
    from stages.core.quant import formats

    model = pins.read(paths.MODEL_PIN)
    checkpoint = pins.fetch(model)
    tuned = formats.read(checkpoint, paths.COMPRESSED, paths.TUNED)
    artifacts.read_manifest(paths.TUNED_MODEL)
    gguf_file.write(paths.GGUF, checkpoint, tuned, paths.TUNED_MODEL, Path(model.name).name)


if __name__ == "__main__":
    stage.run(main)
