"""Exports the untuned student, once for a whole sweep."""

from stages.core import params, paths, running
from stages.core.base import pins
from stages.core.data import examples
from stages.core.export import verification
from stages.core.quant import formats

PARAMS = "chat export.max_token_mismatch"


def main() -> None:
    p = params.load()
    model = pins.read(paths.MODEL_PIN)
    checkpoint = pins.fetch(model)
    untuned = formats.read(checkpoint, paths.COMPRESSED)
    validation = examples.read(paths.TOKENS, "validation")
    allowed = p.export.max_token_mismatch
    with verification.float_graph(paths.ORIGINAL_MODEL, model, p.chat) as traced:
        verification.export(
            paths.INITIAL_MODEL, traced, checkpoint, untuned, validation, p.chat, allowed
        )


if __name__ == "__main__":
    running.run(main)
