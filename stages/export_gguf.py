"""Writes the tuned model's codes for llama.cpp, or a marker."""

from pathlib import Path

from stages.core import params, paths, running
from stages.core.base import artifacts, pins

PARAMS = "export.gguf"


def main() -> None:
    if not params.load().export.gguf:
        artifacts.clear(paths.GGUF)
        artifacts.write_manifest(paths.GGUF, enabled=False)
        return

    from stages.core.export import gguf_file
    from stages.core.quant import formats
    from stages.core.reporting import model_card

    model = pins.read(paths.MODEL_PIN)
    checkpoint = pins.fetch(model)
    tuned = formats.read(checkpoint, paths.COMPRESSED, paths.TUNED)
    artifacts.read_manifest(paths.TUNED_MODEL)
    gguf_file.write(paths.GGUF, checkpoint, tuned, paths.TUNED_MODEL, Path(model.name).name)
    model_card.add(paths.GGUF, model, "llama.cpp")


if __name__ == "__main__":
    running.run(main)
