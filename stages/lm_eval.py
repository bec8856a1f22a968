"""Scores the tuned export on tasks of lm-evaluation-harness, or writes a marker."""

from stages.core import artifacts, harness, params, paths, pins, running
from stages.core.schema import LmEval


def main() -> None:
    p = params.load()
    settings = LmEval(**artifacts.read_record(paths.LM_EVAL_SETTINGS))
    found = {}
    if settings.tasks:
        from stages.core import encoding, ir

        artifacts.read_manifest(paths.TUNED_MODEL)
        model = ir.load(paths.TUNED_MODEL, p.evaluate)
        tokenizer = encoding.load_tokenizer(paths.TUNED_MODEL)
        own = harness.folder(pins.read(paths.LM_EVAL_PIN))
        found = harness.score(model, tokenizer, settings, own)
    artifacts.write_manifest(paths.LM_EVAL, metrics=found)
    artifacts.write_json(paths.LM_EVAL_METRICS, found)


if __name__ == "__main__":
    running.run(main, "Lower lm_eval.batch_size.")
