"""Writes the tuned model's codes for Transformers and vLLM, or a marker."""

from stages.core import params, paths, running
from stages.core.pipeline import artifacts, pins

PARAMS = "export.compressed_tensors"


def main() -> None:
    if not params.load().export.compressed_tensors:
        artifacts.clear(paths.COMPRESSED_TENSORS)
        artifacts.write_manifest(paths.COMPRESSED_TENSORS, enabled=False)
        return

    from stages.core.data import served
    from stages.core.formats.compressed_tensors import writer
    from stages.core.quant import migration
    from stages.core.report import model_card

    checkpoint = pins.fetch(model := pins.read(paths.MODEL_PIN))
    tuned = migration.read(checkpoint, paths.COMPRESSED, paths.TUNED)
    settled = served.exported_tokenizer(), served.generation()
    writer.write(paths.COMPRESSED_TENSORS, checkpoint, tuned, *settled)
    model_card.add(paths.COMPRESSED_TENSORS, model, "Transformers or vLLM", served.chat().system)


if __name__ == "__main__":
    running.run(main)
