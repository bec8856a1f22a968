"""Scores the tuned export on tasks of lm-evaluation-harness, or writes a marker."""

from stages.core import params, paths, running
from stages.core.evaluation import lm_eval_harness
from stages.core.pipeline import artifacts, pins

PARAMS = "evaluate lm_eval"


def main() -> None:
    p = params.load()
    settings = p.lm_eval
    found = {}
    if settings.tasks:
        from stages.core.data import served
        from stages.core.formats.openvino import runtime

        artifacts.read_manifest(paths.TUNED_MODEL)
        model = runtime.load(paths.TUNED_MODEL, p.evaluate)
        tokenizer = served.exported_tokenizer()
        own = lm_eval_harness.folder(pins.read(paths.LM_EVAL_PIN))
        found = lm_eval_harness.score(model, tokenizer, settings, own)
    artifacts.write_manifest(paths.LM_EVAL, metrics=found)
    artifacts.write_json(paths.LM_EVAL_METRICS, found)


if __name__ == "__main__":
    running.run(main, "Lower lm_eval.batch_size.")
