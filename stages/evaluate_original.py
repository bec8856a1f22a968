"""Runs the float model on the test data and the built-in test text, once for a whole sweep."""

from stages.core import params, paths, running
from stages.core.data import served
from stages.core.evaluation import fidelity, in_torch, kinds, predictions, replies
from stages.core.model import loading, weight_files
from stages.core.pipeline import artifacts, gpus, pins

PARAMS = "runtime wwb.batch_size"


def main() -> None:
    p = params.load()
    checkpoint, folder = pins.fetch(pins.read(paths.MODEL_PIN)), paths.ORIGINAL_EVALUATION
    window = artifacts.read_manifest(paths.TOKENS)["window"]
    context = loading.context_length(loading.load_config(checkpoint))
    kinds.write(paths.KINDS, paths.TEST_TEXTS, served.tokenizer(), window, context)
    parts = predictions.parts()
    of_replies = in_torch.run(folder, parts, gpus.placement(p.runtime), p.wwb.batch_size)
    itself = predictions.of_stored(folder, "test")
    losses = fidelity.compare(itself, {}, parts["test"]).loss
    details = {"loss": fidelity.by_sequence(losses, parts["test"]), **replies.rights(folder)}
    artifacts.write_record(folder / paths.DETAILS, **details)
    metrics = predictions.likelihood(losses) | of_replies
    metrics["size_mb"] = sum(file.stat().st_size for file in weight_files.find(checkpoint)) / 1e6
    artifacts.write_manifest(folder, **artifacts.read_manifest(folder), metrics=metrics)
    print(f"perplexity {metrics['perplexity']:.3f} on the test data")


if __name__ == "__main__":
    running.run(main, "Lower data.seqlen or wwb.batch_size.")
