"""Traces the float model. Every export is this graph with other weights, and `speed` times it."""

from dataclasses import asdict

from stages.core.base import artifacts, paths, pins
from stages.core.export import openvino_trace
from stages.core.runner import stage


def main() -> None:
    artifacts.read_manifest(paths.PREFLIGHT)
    model = pins.read(paths.MODEL_PIN)
    openvino_trace.write(
        paths.ORIGINAL_MODEL, pins.fetch(model), enabled=True, source=asdict(model)
    )


if __name__ == "__main__":
    stage.run(main)
