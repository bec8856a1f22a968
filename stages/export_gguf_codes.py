"""Writes the very codes of the OpenVINO export for llama.cpp, or a marker."""

from pathlib import Path

from stages.core import params, paths, running
from stages.core.pipeline import artifacts, pins

PARAMS = "export.gguf_codes"


def main() -> None:
    artifacts.clear(folder := paths.GGUF_CODES)
    if not params.load().export.gguf_codes:
        artifacts.write_manifest(folder, enabled=False)
        return

    from stages.core.data import served
    from stages.core.formats.gguf import file
    from stages.core.model import loading
    from stages.core.quant import migration
    from stages.core.report import model_card

    checkpoint = pins.fetch(model := pins.read(paths.MODEL_PIN))
    tuned = migration.read(checkpoint, paths.COMPRESSED, paths.TUNED)
    header = file.Header(Path(model.name).name, served.exported_tokenizer(), served.generation())
    file.write(folder / file.FIRST, loading.load_mapped(checkpoint), tuned, header)
    artifacts.write_manifest(folder, enabled=True)
    model_card.add(folder, model, "llama.cpp", served.chat().system)


if __name__ == "__main__":
    running.run(main)
