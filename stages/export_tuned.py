"""Exports the tuned student as OpenVINO IR, and a float one as a Hugging Face checkpoint too."""

from stages.core import params, paths, running
from stages.core.base import artifacts, pins
from stages.core.data import examples
from stages.core.export import huggingface, verification
from stages.core.model import tuned_float
from stages.core.quant import formats
from stages.core.quant.artifact import QuantizedModel

PARAMS = "chat export.max_token_mismatch"


def main() -> None:
    p = params.load()
    model = pins.read(paths.MODEL_PIN)
    checkpoint = pins.fetch(model)
    tuned = formats.read(checkpoint, paths.COMPRESSED, paths.TUNED)
    validation = examples.read(paths.TOKENS, "validation")
    allowed = p.export.max_token_mismatch
    with verification.float_graph(paths.ORIGINAL_MODEL, model, p.chat) as traced:
        verification.export(
            paths.TUNED_MODEL, traced, checkpoint, tuned, validation, p.chat, allowed
        )
    if not tuned.tensors:
        huggingface.save_float(paths.FLOAT_MODEL, checkpoint, tuned, paths.TUNED_MODEL)
    elif unrounded := tuned_float.full_weights(paths.ADAPTER):
        whole = QuantizedModel(weights=unrounded)
        huggingface.save_float(paths.FLOAT_MODEL, checkpoint, whole, paths.TUNED_MODEL)
    else:
        artifacts.clear(paths.FLOAT_MODEL)
        artifacts.write_manifest(paths.FLOAT_MODEL, enabled=False)


if __name__ == "__main__":
    running.run(main)
