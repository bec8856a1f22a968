"""Times the tuned export and the float one, or writes a marker."""

from typing import Any

from stages.core import artifacts, examples, paths, running
from stages.core.schema import Speed


def main() -> None:
    settings = Speed(**artifacts.read_record(paths.SPEED_SETTINGS))
    found: dict[str, Any] = {}
    notes: dict[str, Any] = {}
    if settings.enabled:
        from stages.core import timing

        text = examples.read(paths.TOKENS, "test").tokens
        found, notes = timing.compare(paths.TUNED_MODEL, paths.ORIGINAL_MODEL, text, settings)
    artifacts.write_manifest(paths.SPEED, metrics=found, **notes)
    artifacts.write_json(paths.SPEED_METRICS, found)


if __name__ == "__main__":
    running.run(main, "Set speed.enabled to false.")
