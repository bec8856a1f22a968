"""Scores the tuned float model, once for every size and format, or writes a marker."""

from functools import partial

from stages.core import params, paths, running
from stages.core.pipeline import artifacts

PARAMS = "runtime wwb.batch_size"


def main() -> None:
    p = params.load()
    adapter, folder = artifacts.read_manifest(paths.ADAPTER), paths.FLOAT_EVALUATION
    if not adapter["enabled"]:
        artifacts.clear(folder)
        artifacts.write_manifest(folder, enabled=False)
        return

    from stages.core.evaluation import in_torch, predictions
    from stages.core.model import tuned_float
    from stages.core.pipeline import gpus

    where = gpus.placement(p.runtime)
    tuned = partial(tuned_float.replacements, paths.ADAPTER, device=where.device)
    of_replies = in_torch.run(folder, predictions.parts(), where, p.wwb.batch_size, tuned)
    metrics, _ = predictions.score(partial(predictions.of_stored, folder))
    notes = artifacts.read_manifest(folder) | {key: adapter[key] for key in ("aim", "rerounded")}
    artifacts.write_manifest(folder, **notes, enabled=True, metrics=metrics | of_replies)
    print(f"perplexity {metrics['perplexity']:.3f} on the test data")


if __name__ == "__main__":
    running.run(main, "Lower data.seqlen or wwb.batch_size.")
