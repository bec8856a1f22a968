"""WWB similarity of the student while it trains, for `select_by: similarity`."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from transformers import GenerationConfig, PreTrainedModel

from stages.core.data.served import Served
from stages.core.evaluation import answers
from stages.core.model import generation
from stages.core.model.batching import BatchSize
from stages.core.pipeline import artifacts, pins


def similarity_measure(
    folder: Path, served: Served, batch_size: BatchSize
) -> Callable[[PreTrainedModel], float] | None:
    """Returns a function that scores a model on the selection prompts, or None if that is off."""
    manifest = artifacts.read_manifest(folder)
    if not manifest["enabled"]:
        return None

    from stages.core.evaluation import wwb  # sentence-transformers takes seconds to import

    references = answers.read(folder / answers.FILE)
    tokenizer = served.tokenizer()
    encoder = wwb.load_encoder(pins.fetch(pins.Pin(**manifest["encoder"])))

    def measure(model: PreTrainedModel) -> float:
        model.generation_config = GenerationConfig(**served.generation)
        length = manifest["max_new_tokens"]
        given = generation.answer(model, tokenizer, references.prompts, length, batch_size)
        return fmean(wwb.similarity(encoder, references.answers, given))

    return measure
