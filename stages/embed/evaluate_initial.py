"""Scores the untuned base in torch, once for a whole sweep."""

from stages.core import params, paths, running
from stages.core.embedding import base_models, evaluation, prompt_tokens
from stages.core.embedding.base_models import TorchEmbedder
from stages.core.embedding.settings import Params
from stages.core.pipeline import gpus, pins

PARAMS = "runtime lora.base evaluate.batch_size"


def main() -> None:
    p = params.load_as(Params)
    where = gpus.placement(p.runtime)
    model = base_models.load(pins.fetch(pins.read(paths.MODEL_PIN)), p.lora.base, where).to(
        where.device
    )
    embedder = TorchEmbedder(model, prompt_tokens.read_prompter(paths.PROMPTER))
    evaluation.evaluate(paths.INITIAL_EVALUATION, embedder, paths.CASES, p.evaluate.batch_size)


if __name__ == "__main__":
    running.run(main, "Lower evaluate.batch_size.")
