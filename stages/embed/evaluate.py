"""Gives the verdict, and all scores: in the metrics file, in the report and in the terminal."""

from stages.core import params, paths, running
from stages.core.embedding import cases, report, verdict
from stages.core.embedding.settings import Params
from stages.core.evaluation import gates
from stages.core.pipeline import artifacts, provenance
from stages.core.report import pages
from stages.core.train import wandb_logging

PARAMS = "gates"


def main() -> None:
    made_of = provenance.of_run(paths.PROVENANCE, "embed.evaluate", params.load_all(Params))
    p, metrics = params.load_as(Params), report.gather()
    model = artifacts.read_manifest(paths.MODEL)
    outcome = gates.described(verdict.apply(p.gates, metrics, model["recipe"]))
    metrics = {"passed": outcome["passed"], **metrics}
    curves = paths.LOSS_CURVE, paths.VALIDATION_CURVE
    artifacts.copy_curves(paths.ADAPTER, curves)
    content = report.content(metrics, cases.read(paths.CASES).triplets, curves) | {"gates": outcome}
    pages.write(paths.REPORT, paths.EMBEDDING_REPORT_TEMPLATE, model=model, **content)
    artifacts.write_json(paths.EVAL_METRICS, metrics)
    provenance.write_verdict(paths.VERDICT, made_of, outcome, metrics, [paths.MODEL])
    wandb_logging.conclude(params.wandb(Params), curves, metrics)
    pages.announce(content, paths.MODEL, paths.REPORT)


if __name__ == "__main__":
    running.run(main)
