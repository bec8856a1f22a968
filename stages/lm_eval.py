"""Scores one format's export on tasks of lm-evaluation-harness, if there are any."""

from typing import Any

from stages.core import params, paths, running
from stages.core.evaluation import lm_eval_harness
from stages.core.formats.format import Export
from stages.core.pipeline import artifacts, pins
from stages.core.pipeline.settings import Params

PARAMS = "runtime lm_eval"
PARTS = "reader runtime activations"


def main() -> None:
    entry, p = running.entry(), params.load()
    metrics = {}
    if p.lm_eval.tasks:
        from stages.core.data import served

        model = served.read(paths.PREFLIGHT, paths.MODEL_PIN)
        export = Export(entry, paths.EXPORTS / entry.name, paths.PREPARED / entry.name, model)
        artifacts.read_manifest(export.folder)
        tasks = lm_eval_harness.folder(pins.read(paths.LM_EVAL_PIN))
        tokenizer = model.exported_tokenizer()
        metrics = lm_eval_harness.score(*_opened(export, p), tokenizer, p.lm_eval, tasks)
    artifacts.write_manifest(paths.LM_EVAL / entry.name, metrics=metrics)


def _opened(export: Export, p: Params) -> tuple[Any, Any]:
    """Returns the model that generates, and what gives its logits."""
    import torch

    from stages.core.evaluation import scorer
    from stages.core.pipeline import gpus

    if export.entry.runtime and scorer.is_scored_in_its_runtime(export):
        opened = export.entry.runtime.load(export, p)
        # The logits go through the KV cache, so that its precision counts.
        return opened.model, lambda rows: torch.cat([*opened.logit_chunks(rows, rows.shape[1])], 1)
    where = gpus.placement(p.runtime)
    weights = scorer.as_served(export, where.device)
    model = scorer.InTorch(export.served, where, weights).generating()
    return model, torch.no_grad()(lambda rows: model(input_ids=rows, use_cache=False).logits)


if __name__ == "__main__":
    running.run(main, "Lower lm_eval.batch_size.")
