"""Exports the tuned student as OpenVINO IR, and a float one as a Hugging Face checkpoint too."""

from stages.core import params, paths, running
from stages.core.base import artifacts, pins
from stages.core.data import examples
from stages.core.export import huggingface, openvino_graph, verification
from stages.core.model import tuned_float
from stages.core.quant import formats
from stages.core.reporting import model_card

PARAMS = "chat export.max_token_mismatch"


def main() -> None:
    p = params.load()
    checkpoint = pins.fetch(model := pins.read(paths.MODEL_PIN))
    tuned = formats.read(checkpoint, paths.COMPRESSED, paths.TUNED)
    folder, traced = paths.TUNED_MODEL, paths.ORIGINAL_MODEL
    if untuned := not artifacts.read_manifest(paths.TUNED)["epoch"]:
        openvino_graph.write(folder, traced, tuned)
    if untuned and artifacts.have_same_files(folder, paths.INITIAL_MODEL):  # That one is checked.
        artifacts.write_manifest(folder, **artifacts.link(paths.INITIAL_MODEL, folder))
    else:
        validation, allowed = examples.read(paths.TOKENS, "validation"), p.export.max_token_mismatch
        verification.export(folder, traced, checkpoint, tuned, validation, p.chat, allowed)
    unrounded = tuned_float.full_weights(paths.ADAPTER) if tuned.tensors else tuned.weights
    if unrounded or not tuned.tensors:
        huggingface.save_float(paths.FLOAT_MODEL, checkpoint, unrounded, paths.TUNED_MODEL)
        model_card.add(paths.FLOAT_MODEL, model, "Transformers")
    else:
        artifacts.clear(paths.FLOAT_MODEL)
        artifacts.write_manifest(paths.FLOAT_MODEL, enabled=False)


if __name__ == "__main__":
    running.run(main)
