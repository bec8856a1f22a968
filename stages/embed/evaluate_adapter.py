"""Scores the base with its adapter, in torch."""

from stages.core import params, paths, running
from stages.core.embedding import base_models, evaluation, prompt_tokens
from stages.core.embedding.base_models import TorchEmbedder
from stages.core.embedding.settings import Params
from stages.core.pipeline import artifacts, gpus, pins

PARAMS = "runtime evaluate.batch_size"


def main() -> None:
    p = params.load_as(Params)
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    model = base_models.tuned(checkpoint, paths.ADAPTER, gpus.placement(p.runtime))
    embedder = TorchEmbedder(model, prompt_tokens.read_prompter(paths.PROMPTER))
    step = artifacts.read_manifest(paths.ADAPTER)["step"]
    evaluation.evaluate(
        paths.ADAPTER_EVALUATION, embedder, paths.CASES, p.evaluate.batch_size, step
    )


if __name__ == "__main__":
    running.run(main, "Lower evaluate.batch_size.")
