"""Writes one format's files from the tuned model, unless tuning has left the first ones right."""

from stages.core import params, paths, running
from stages.core.pipeline import artifacts, digests

PARAMS = "runtime rotate.method"
PARTS = "grids writer"


def main() -> None:
    entry, p = running.entry(), params.load()
    folder, initial = paths.EXPORTS / entry.name, paths.INITIAL_EXPORTS / entry.name
    compressed, tuned = paths.COMPRESSED / entry.name, paths.TUNED / entry.name
    prepared = paths.PREPARED / entry.name
    if not artifacts.read_manifest(tuned)["epoch"] and (initial / artifacts.MANIFEST).exists():
        made_of = digests.of_all(compressed, prepared, paths.PREFLIGHT, paths.MODEL_PIN)
        if artifacts.read_manifest(initial)["made_of"] == made_of:
            artifacts.write_manifest(folder, **artifacts.link(initial, folder))
            return
    from stages.core.data import examples, served
    from stages.core.formats.format import Export
    from stages.core.model import accounting
    from stages.core.pipeline import gpus
    from stages.core.quant import migration

    export = Export(entry, folder, prepared, served.read(paths.PREFLIGHT, paths.MODEL_PIN))
    quantized = migration.read(export.served.checkpoint, compressed, tuned, entry.grids.grid)
    validation, device = examples.read(paths.TOKENS, "validation"), gpus.placement(p.runtime).device
    artifacts.clear(folder)
    notes = entry.writer.write(export, p, quantized, validation, device)
    rotated = p.rotate.method != "none"
    artifacts.write_manifest(folder, **accounting.settled(export.served.checkpoint, notes, rotated))


if __name__ == "__main__":
    running.run(main)
