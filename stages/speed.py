"""Times the tuned export and the float one, or writes a marker."""

from typing import Any

from stages.core import params, paths, running
from stages.core.data import examples
from stages.core.pipeline import artifacts

PARAMS = "speed"


def main() -> None:
    p = params.load()
    settings = p.speed
    found: dict[str, Any] = {}
    notes: dict[str, Any] = {}
    if settings.enabled:
        from stages.core.formats.openvino import throughput

        text = examples.read(paths.TOKENS, "test").tokens
        found, notes = throughput.compare(paths.TUNED_MODEL, paths.ORIGINAL_MODEL, text, settings)
    artifacts.write_manifest(paths.SPEED, metrics=found, **notes)
    artifacts.write_json(paths.SPEED_METRICS, found)


if __name__ == "__main__":
    running.run(main, "Set speed.enabled to false.")
