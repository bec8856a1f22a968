"""Does for one format what no rounding can change: counts its bytes, and traces any graph."""

from stages.core import params, paths, running
from stages.core.pipeline import artifacts

PARAMS = ""
PARTS = "preparer"


def main() -> None:
    entry, sizes = running.entry(), {}
    artifacts.clear(folder := paths.PREPARED / entry.name)
    if preparer := entry.preparer:
        from stages.core.data import served

        model = served.read(paths.PREFLIGHT, paths.MODEL_PIN)
        sizes = preparer.prepare(entry, params.load(), folder, model)
    # The rounding depends on this file alone, so a new trace of the same size does not repeat it.
    artifacts.write_record(folder / paths.SIZES, **sizes)
    artifacts.write_manifest(folder)


if __name__ == "__main__":
    running.run(main)
