"""Scores the tuned float model, and writes it as a checkpoint unless an adapter holds it."""

from functools import partial

from stages.core import params, paths, running
from stages.core.pipeline import artifacts

PARAMS = "runtime wwb.batch_size run.stays_float run.metric run.learns"


def main() -> None:
    p, is_tuned = params.load(), artifacts.read_manifest(paths.ADAPTER)["enabled"]
    for marker in (paths.FLOAT_EXPORT, paths.FLOAT_EVALUATION):
        artifacts.clear(marker)
        artifacts.write_manifest(marker, enabled=False)
    if not is_tuned and not p.run.stays_float:
        return
    from stages.core.data import served
    from stages.core.evaluation import kinds, predictions, scorer
    from stages.core.model import accounting, devices, huggingface, loading, tuned_float, unloaded
    from stages.core.pipeline import gpus
    from stages.core.quant.rotation import fusion

    model = served.read(paths.PREFLIGHT, paths.MODEL_PIN)
    weights = tuned_float.full_weights(paths.ADAPTER)
    if p.run.stays_float:
        source = fusion.source(paths.ADAPTER, paths.ROTATION, devices.CPU.device)
        weights = {n: make() for n, make in source(loading.load_mapped(model.checkpoint)).items()}
    if weights or p.run.stays_float:
        tokenizer, folder = model.exported_tokenizer(), paths.FLOAT_EXPORT
        rotated = (
            p.run.stays_float and artifacts.read_manifest(paths.ROTATION).get("method") != "none"
        )
        huggingface.save_float(
            folder, model.checkpoint, weights, tokenizer, model.generation, rotated
        )
        whole = loading.load_mapped(model.checkpoint, towers=True).state_dict()
        notes = {
            "enabled": True,
            "written": [*whole, *unloaded.draft_head(model.checkpoint, rotated)],
        }
        artifacts.write_manifest(folder, **accounting.settled(model.checkpoint, notes, rotated))
    del weights
    if not is_tuned:
        return
    on = predictions.benchmark(
        model,
        gpus.placement(p.runtime),
        paths.TOKENS,
        paths.KINDS,
        paths.WWB_ENCODER_PIN,
        paths.ORIGINAL_EVALUATION,
        paths.TEACHER_TEST,
    )
    tuned = partial(tuned_float.replacements, paths.ADAPTER, device=on.where.device)
    folder = paths.FLOAT_EVALUATION
    metrics = scorer.of_float_model(folder, on, tuned, p.wwb.batch_size)
    artifacts.write_manifest(
        folder,
        **artifacts.read_manifest(folder),
        enabled=True,
        aim=p.run.metric,
        learns=p.run.learns,
        nearest_kind=kinds.nearest(on.kinds, on.parts[kinds.PART], on.parts["test"]),
        metrics=metrics,
    )
    print(f"perplexity {metrics['perplexity']:.3f} on the test data")


if __name__ == "__main__":
    running.run(main, "Lower data.seqlen or wwb.batch_size.")
