"""Exports the tuned student as OpenVINO IR, and a float one as a Hugging Face checkpoint too."""

from stages.core import params, paths, running
from stages.core.base import artifacts, pins
from stages.core.data import examples
from stages.core.export import huggingface, verification
from stages.core.model import tuned_float
from stages.core.quant import formats

PARAMS = "chat export.max_token_mismatch"


def main() -> None:
    p = params.load()
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    tuned = formats.read(checkpoint, paths.COMPRESSED, paths.TUNED)
    validation = examples.read(paths.TOKENS, "validation")
    traced, allowed = paths.ORIGINAL_MODEL, p.export.max_token_mismatch
    verification.export(paths.TUNED_MODEL, traced, checkpoint, tuned, validation, p.chat, allowed)
    unrounded = tuned_float.full_weights(paths.ADAPTER) if tuned.tensors else tuned.weights
    if unrounded or not tuned.tensors:
        huggingface.save_float(paths.FLOAT_MODEL, checkpoint, unrounded, paths.TUNED_MODEL)
    else:
        artifacts.clear(paths.FLOAT_MODEL)
        artifacts.write_manifest(paths.FLOAT_MODEL, enabled=False)


if __name__ == "__main__":
    running.run(main)
