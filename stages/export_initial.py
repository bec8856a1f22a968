"""Exports the untuned student, once for a whole sweep."""

from stages.core import params, paths, running
from stages.core.base import pins
from stages.core.data import examples
from stages.core.export import verification
from stages.core.quant import formats

PARAMS = "chat export.max_token_mismatch"


def main() -> None:
    p = params.load()
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    untuned = formats.read(checkpoint, paths.COMPRESSED)
    validation = examples.read(paths.TOKENS, "validation")
    traced, allowed = paths.ORIGINAL_MODEL, p.export.max_token_mismatch
    verification.export(
        paths.INITIAL_MODEL, traced, checkpoint, untuned, validation, p.chat, allowed
    )


if __name__ == "__main__":
    running.run(main)
