"""Scores the base with its adapter, in torch."""

from stages.core import models, params, paths, pins, running
from stages.core.embedding import bases, judging, prompting, schema
from stages.core.embedding import paths as own
from stages.core.embedding.torch_embedder import TorchEmbedder


def main() -> None:
    p = params.load_as(schema.Params)
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    model = bases.tuned(checkpoint, own.ADAPTER, models.placement(p.runtime))
    embedder = TorchEmbedder(model, prompting.read_prompter(own.PROMPTER))
    judging.evaluate(own.ADAPTER_EVALUATION, embedder, own.CASES)


if __name__ == "__main__":
    running.run(main, "Lower evaluate.batch_size.")
