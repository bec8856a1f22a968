"""Sets all scores side by side: in the metrics file, in the report and in the terminal."""

from stages.core import params, paths, running
from stages.core.base import artifacts
from stages.core.embedding import cases, report
from stages.core.embedding.settings import Params
from stages.core.reporting import pages
from stages.core.train import wandb_logging

PARAMS = ""


def main() -> None:
    metrics = report.gather(paths.EVALUATION, paths.ADAPTER_EVALUATION, paths.INITIAL_EVALUATION)
    curves = paths.LOSS_CURVE, paths.VALIDATION_CURVE
    evaluations = paths.INITIAL_EVALUATION, paths.EVALUATION
    model = artifacts.read_manifest(paths.MODEL)
    content = report.content(metrics, model, evaluations, curves, cases.read(paths.CASES))
    pages.write(paths.REPORT, paths.EMBEDDING_REPORT_TEMPLATE, **content)
    artifacts.write_json(paths.EVAL_METRICS, metrics)
    wandb_logging.conclude(params.wandb(Params), curves, metrics)
    pages.announce(content, paths.MODEL, paths.REPORT)


if __name__ == "__main__":
    running.run(main)
