"""Exports the tuned student as OpenVINO IR, and a float one as a Hugging Face checkpoint too."""

from stages.core.base import artifacts, paths, pins
from stages.core.data import examples
from stages.core.export import huggingface, verification
from stages.core.quant import artifact
from stages.core.runner import stage


def main() -> None:
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    tuned = artifact.read(paths.COMPRESSED, tuned=paths.TUNED)
    validation = examples.read(paths.TOKENS, "validation")
    verification.export(paths.TUNED_MODEL, checkpoint, tuned, validation)
    if tuned.layouts:
        artifacts.write_manifest(paths.FLOAT_MODEL, enabled=False)
    else:
        huggingface.save_float(paths.FLOAT_MODEL, checkpoint, tuned)


if __name__ == "__main__":
    stage.run(main)
