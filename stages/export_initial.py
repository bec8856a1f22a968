"""Exports the model as it was rounded, before `finetune`."""

from stages.core import params, paths, running
from stages.core.data import examples, served
from stages.core.formats.openvino import writer
from stages.core.pipeline import artifacts, digests, pins
from stages.core.quant import migration

PARAMS = "export.max_token_mismatch"


def main() -> None:
    p = params.load()
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    untuned = migration.read(checkpoint, paths.COMPRESSED)
    validation = examples.read(paths.TOKENS, "validation")
    traced, allowed = paths.ORIGINAL_MODEL, p.export.max_token_mismatch
    writer.export(
        paths.INITIAL_MODEL, traced, checkpoint, untuned, validation, served.chat(), allowed
    )
    made_of = [digests.of(path) for path in (paths.COMPRESSED, traced)]
    notes = artifacts.read_manifest(paths.INITIAL_MODEL)
    artifacts.write_manifest(paths.INITIAL_MODEL, **notes, made_of=made_of)


if __name__ == "__main__":
    running.run(main)
