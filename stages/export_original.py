"""Exports the float model for `speed` to compare with, or writes a marker."""

from stages.core.base import artifacts, paths, pins
from stages.core.runner import params, stage


def main() -> None:
    p = params.load()
    artifacts.read_manifest(paths.PREFLIGHT)
    if not p.speed.enabled:
        artifacts.write_manifest(paths.ORIGINAL_MODEL, enabled=False)
        return

    from stages.core.data import tokenization
    from stages.core.export import openvino_ir
    from stages.core.model import loading

    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    tokenizer = tokenization.load_tokenizer(checkpoint)
    openvino_ir.write(paths.ORIGINAL_MODEL, loading.load(checkpoint), tokenizer, half=True)
    artifacts.write_manifest(paths.ORIGINAL_MODEL, enabled=True)


if __name__ == "__main__":
    stage.run(main, "Set speed.enabled to false.")
