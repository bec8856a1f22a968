"""Gives the verdict, and all scores: in the metrics file, in the report and in the terminal."""

from stages.core import params, paths, running
from stages.core.base import artifacts
from stages.core.reporting import gates, language_model, pages, sizing, summary
from stages.core.runner.settings import Params
from stages.core.train import wandb_logging

PARAMS = "gates"


def main() -> None:
    p = params.load()
    metrics = summary.gather(
        paths.EVALUATION, paths.INITIAL_EVALUATION, paths.TEACHER_PIN, paths.BASELINE
    )
    model = artifacts.read_manifest(paths.MODEL)
    verdict = gates.described(gates.apply(p.gates, metrics, model["recipe"]))
    metrics = {"passed": verdict["passed"], **metrics}
    curves = paths.LOSS_CURVE, paths.VALIDATION_CURVE
    content = language_model.content(
        metrics,
        model,
        (paths.INITIAL_EVALUATION, paths.EVALUATION),
        curves,
        artifacts.read_manifest(paths.LAYERS),
        artifacts.read_manifest(paths.SPEED),
        artifacts.read_manifest(paths.LM_EVAL)["metrics"],
    )
    tokens = artifacts.read_manifest(paths.TOKENS)
    content |= {"example": tokens.get("example"), "remarks": tokens.get("remarks", {})}
    content |= {
        "gates": verdict,
        "outlook": sizing.outlook(artifacts.read_if_made(paths.PLAN), metrics),
    }
    pages.write(paths.REPORT, paths.REPORT_TEMPLATE, **content)
    artifacts.write_json(paths.EVAL_METRICS, metrics)
    more = {"lm_eval": content["tasks"], "speed": content["speed"]["metrics"]}
    wandb_logging.conclude(params.wandb(Params), curves, metrics | more, paths.REPORT)
    pages.announce(content, paths.MODEL, paths.REPORT)


if __name__ == "__main__":
    running.run(main)
