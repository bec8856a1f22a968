"""Writes the tuned model's codes for Transformers and vLLM, or a marker."""

from stages.core import params, paths, running
from stages.core.base import artifacts, pins

PARAMS = "export.compressed_tensors"


def main() -> None:
    if not params.load().export.compressed_tensors:
        artifacts.clear(paths.COMPRESSED_TENSORS)
        artifacts.write_manifest(paths.COMPRESSED_TENSORS, enabled=False)
        return

    from stages.core.data import served
    from stages.core.export import compressed_tensors_files
    from stages.core.quant import formats
    from stages.core.reporting import model_card

    checkpoint = pins.fetch(model := pins.read(paths.MODEL_PIN))
    tuned = formats.read(checkpoint, paths.COMPRESSED, paths.TUNED)
    settled = served.exported_tokenizer(), served.generation()
    compressed_tensors_files.write(paths.COMPRESSED_TENSORS, checkpoint, tuned, *settled)
    model_card.add(paths.COMPRESSED_TENSORS, model, "Transformers or vLLM", served.chat().system)


if __name__ == "__main__":
    running.run(main)
