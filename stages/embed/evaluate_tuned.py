"""Scores the export."""

from stages.core import artifacts, paths, pins, running
from stages.core.embedding import judging
from stages.core.embedding import paths as own
from stages.core.embedding.embedder import Embedder


def main() -> None:
    artifacts.read_manifest(paths.TUNED_MODEL)
    embedder = Embedder(paths.TUNED_MODEL, trust_remote_code=pins.may_run_code())
    size = sum(file.stat().st_size for file in paths.TUNED_MODEL.glob("*_model.bin"))
    judging.evaluate(paths.EVALUATION, embedder, own.CASES, size_mb=size / 1e6)


if __name__ == "__main__":
    running.run(main, "Lower evaluate.batch_size.")
