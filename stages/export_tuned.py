"""Exports the tuned student as OpenVINO IR, and a float one as a Hugging Face checkpoint too."""

from stages.core import params, paths, running
from stages.core.pipeline import artifacts, digests, pins

PARAMS = "export.max_token_mismatch"


def main() -> None:
    allowed, folder = params.load().export.max_token_mismatch, paths.TUNED_MODEL
    artifacts.clear(paths.FLOAT_MODEL)
    artifacts.write_manifest(paths.FLOAT_MODEL, enabled=False)
    is_rounded = artifacts.read_manifest(paths.COMPRESSED).get("schemes")
    if is_initial := _is_the_initial_export():
        artifacts.write_manifest(folder, **artifacts.link(paths.INITIAL_MODEL, folder))
    if is_initial and is_rounded and not (paths.ADAPTER / "weights.safetensors").exists():
        return

    from stages.core.data import examples, served
    from stages.core.formats.openvino import writer
    from stages.core.model import huggingface, tuned_float
    from stages.core.quant import migration
    from stages.core.report import model_card

    checkpoint = pins.fetch(model := pins.read(paths.MODEL_PIN))
    tuned = migration.read(checkpoint, paths.COMPRESSED, paths.TUNED)
    if not is_initial:
        validation, traced = examples.read(paths.TOKENS, "validation"), paths.ORIGINAL_MODEL
        writer.export(folder, traced, checkpoint, tuned, validation, served.chat(), allowed)
    unrounded = tuned_float.full_weights(paths.ADAPTER) if tuned.tensors else tuned.weights
    if unrounded or not tuned.tensors:
        settled = served.exported_tokenizer(), served.generation()
        huggingface.save_float(paths.FLOAT_MODEL, checkpoint, unrounded, *settled)
        model_card.add(paths.FLOAT_MODEL, model, "Transformers", served.chat().system)


def _is_the_initial_export() -> bool:
    """Whether `finetune` has changed nothing, and that export is of the same weights and graph."""
    if artifacts.read_manifest(paths.TUNED)["epoch"] or not paths.INITIAL_MODEL.exists():
        return False
    made_of = artifacts.read_manifest(paths.INITIAL_MODEL).get("made_of")
    return bool(made_of == [digests.of(path) for path in (paths.COMPRESSED, paths.ORIGINAL_MODEL)])


if __name__ == "__main__":
    running.run(main)
