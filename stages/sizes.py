"""Counts the bytes of an export besides its matrices, if a size budget needs them exactly."""

from stages.core import params, paths, running
from stages.core.pipeline import artifacts, pins

PARAMS = "compress.has_budget"


def main() -> None:
    artifacts.clear(paths.SIZES)
    traced = None
    if (
        params.load().compress.has_budget
        and not artifacts.read_manifest(paths.PREFLIGHT)["no_openvino"]
    ):
        from stages.core.formats.openvino import tracing

        # It has a trace of its own, so that a run for another format alone needs none.
        tracing.write(draft := paths.SIZES / "trace", pins.fetch(pins.read(paths.MODEL_PIN)))
        traced = tracing.count_bytes(draft, artifacts.read_manifest(draft))
        artifacts.clear(paths.SIZES)
    artifacts.write_manifest(paths.SIZES, traced=traced)


if __name__ == "__main__":
    running.run(main)
