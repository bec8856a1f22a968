"""Gives the verdict, and all scores: in the metrics file, in the report and in the terminal."""

import json

from stages.core import params, paths, running
from stages.core.evaluation import gates
from stages.core.pipeline import artifacts
from stages.core.pipeline.settings import Params
from stages.core.report import language_model, pages, results
from stages.core.train import wandb_logging

PARAMS = "gates"


def main() -> None:
    p = params.load()
    metrics = results.gather()
    model = artifacts.read_manifest(paths.MODEL)
    gguf = json.loads(paths.GGUF_METRICS.read_bytes())
    verdict = gates.described(gates.apply(p.gates, metrics, model["recipe"], gguf))
    metrics = {"passed": verdict["passed"], **metrics}
    content = language_model.content(metrics, model, gguf) | {"gates": verdict}
    pages.write(paths.REPORT, paths.REPORT_TEMPLATE, **content)
    artifacts.write_json(paths.EVAL_METRICS, metrics)
    curves = paths.LOSS_CURVE, paths.VALIDATION_CURVE
    more = {"lm_eval": content["tasks"], "speed": content["speed"]["metrics"]}
    wandb_logging.conclude(params.wandb(Params), curves, metrics | more)
    pages.announce(content, paths.MODEL, paths.REPORT)


if __name__ == "__main__":
    running.run(main)
