"""Records what the original model predicts and answers, once for every later score."""

from stages.core import params, paths, running
from stages.core.data import served, sizes
from stages.core.data.readers import prompt_files
from stages.core.evaluation import answers, fidelity, kinds, predictions, replies, scorer
from stages.core.model import loading, weight_files
from stages.core.pipeline import artifacts, gpus, pins

PARAMS = "runtime wwb selection.samples selection.max_new_tokens selection.batch_size"


def main() -> None:
    p, model = params.load(), served.read(paths.PREFLIGHT, paths.MODEL_PIN)
    config, folder = loading.load_config(model.checkpoint), paths.ORIGINAL_EVALUATION
    window, context = (
        artifacts.read_manifest(paths.TOKENS)["window"],
        loading.context_length(config),
    )
    kinds.write(paths.KINDS, paths.ROOT / paths.TEST_TEXTS, model.tokenizer(), window, context)
    on = predictions.benchmark(
        model, gpus.placement(p.runtime), paths.TOKENS, paths.KINDS, paths.WWB_ENCODER_PIN, folder
    )
    original = scorer.InTorch(model, on.where)
    scorer.store_states(folder, original.predicting(on.parts), on.parts)
    losses = on.compare(on.of_stored(folder, "test"), {}).loss
    metrics = predictions.likelihood(losses)
    print(f"perplexity {metrics['perplexity']:.3f} on the test data")

    selecting = pins.read(paths.SELECTION_PROMPTS_PIN)
    for marker in (paths.REFERENCES, paths.SELECTION):
        artifacts.clear(marker)
        artifacts.write_manifest(marker, enabled=False)
    answering = original.generating() if on.requests or p.wwb.samples or selecting.name else None
    if on.requests:
        replies.record(folder, on, answering, p.wwb.batch_size)
    if p.wwb.samples:
        prompts = prompt_files.read(pins.fetch(pins.read(paths.WWB_PROMPTS_PIN)), p.wwb.samples)
        length = sizes.of(config).answer if p.wwb.max_new_tokens == "auto" else p.wwb.max_new_tokens
        print(f"answering {len(prompts)} prompts, with wwb.max_new_tokens at {length}")
        answers.record(
            paths.REFERENCES, model, answering, prompts, length, p.wwb.batch_size, p.wwb.engine
        )
    if selecting != pins.OFF:
        # Tuning takes its settings from here, so they retrain only while selection is on.
        prompts = prompt_files.read(pins.fetch(selecting), p.selection.samples)
        length, size = p.selection.max_new_tokens, p.selection.batch_size
        answers.record(paths.SELECTION, model, answering, prompts, length, size)

    by_sequence = fidelity.by_sequence(losses, on.parts["test"])
    artifacts.write_record(folder / paths.DETAILS, loss=by_sequence)
    metrics["size_mb"] = weight_files.original_bytes(model.checkpoint) / 1e6
    artifacts.write_manifest(folder, **artifacts.read_manifest(folder), metrics=metrics)


if __name__ == "__main__":
    running.run(main, "Lower wwb.batch_size, wwb.max_new_tokens or data.seqlen.")
