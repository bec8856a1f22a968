"""Scores the untuned base in torch, once for a whole sweep."""

from stages.core import models, params, paths, pins, running
from stages.core.embedding import bases, judging, prompting, schema
from stages.core.embedding import paths as own
from stages.core.embedding.torch_embedder import TorchEmbedder


def main() -> None:
    p = params.load_as(schema.Params)
    where = models.placement(p.runtime)
    model = bases.load(pins.fetch(pins.read(paths.MODEL_PIN)), p.lora.base, where).to(where.device)
    embedder = TorchEmbedder(model, prompting.read_prompter(own.PROMPTER))
    judging.evaluate(paths.INITIAL_EVALUATION, embedder, own.CASES)


if __name__ == "__main__":
    running.run(main, "Lower evaluate.batch_size.")
