"""Sets all scores side by side: in the metrics file, in the report and in the terminal."""

from stages.core import artifacts, pages, params, paths, running, tracking
from stages.core.embedding import cases, report, schema
from stages.core.embedding import paths as own


def main() -> None:
    metrics = report.gather(paths.EVALUATION, own.ADAPTER_EVALUATION, paths.INITIAL_EVALUATION)
    curves = paths.LOSS_CURVE, paths.VALIDATION_CURVE
    evaluations = paths.INITIAL_EVALUATION, paths.EVALUATION
    model = artifacts.read_manifest(paths.MODEL)
    content = report.content(metrics, model, evaluations, curves, cases.read(own.CASES))
    pages.write(paths.REPORT, own.EMBEDDING_REPORT_TEMPLATE, **content)
    artifacts.write_json(paths.EVAL_METRICS, metrics)
    tracking.conclude(params.wandb(schema.Params), curves, metrics, paths.REPORT)
    pages.announce(content, paths.MODEL, paths.REPORT)


if __name__ == "__main__":
    running.run(main)
