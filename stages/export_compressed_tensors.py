"""Writes the tuned model's codes for Transformers and vLLM, or a marker."""

from stages.core.base import artifacts, paths, pins
from stages.core.runner import stage


def main() -> None:
    if not artifacts.read_record(paths.COMPRESSED_TENSORS_SETTINGS)["enabled"]:
        artifacts.clear(paths.COMPRESSED_TENSORS)
        artifacts.write_manifest(paths.COMPRESSED_TENSORS, enabled=False)
        return

    from stages.core.export import compressed_tensors_files
    from stages.core.quant import formats

    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    tuned = formats.read(checkpoint, paths.COMPRESSED, paths.TUNED)
    artifacts.read_manifest(paths.TUNED_MODEL)
    compressed_tensors_files.write(paths.COMPRESSED_TENSORS, checkpoint, tuned, paths.TUNED_MODEL)


if __name__ == "__main__":
    stage.run(main)
