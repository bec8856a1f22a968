"""Scores the export."""

from stages.core import params, paths, running
from stages.core.embedding import evaluation
from stages.core.embedding.embedder import Embedder
from stages.core.embedding.settings import Params
from stages.core.pipeline import artifacts, pins

PARAMS = "evaluate.batch_size"


def main() -> None:
    p = params.load_as(Params)
    artifacts.read_manifest(paths.TUNED_MODEL)
    embedder = Embedder(paths.TUNED_MODEL, trust_remote_code=pins.may_run_code())
    size = sum(file.stat().st_size for file in paths.TUNED_MODEL.glob("*_model.bin"))
    evaluation.evaluate(
        paths.EVALUATION, embedder, paths.CASES, p.evaluate.batch_size, size_mb=size / 1e6
    )


if __name__ == "__main__":
    running.run(main, "Lower evaluate.batch_size.")
