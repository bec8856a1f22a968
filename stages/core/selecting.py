"""WWB similarity of the student while it trains, for `select_by: similarity`."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from transformers import PreTrainedModel

from stages.core import answers, artifacts, encoding, generation, pins


def similarity_measure(folder: Path, checkpoint: Path) -> Callable[[PreTrainedModel], float] | None:
    """A function that scores a model on the selection prompts, or None if selection is by loss."""
    manifest = artifacts.read_manifest(folder)
    if not manifest["enabled"]:
        return None

    from stages.core import wwb  # sentence-transformers takes seconds to import

    references = answers.read(folder / answers.FILE)
    tokenizer = encoding.load_tokenizer(checkpoint)
    encoder = wwb.load_encoder(pins.fetch(pins.Pin(**manifest["encoder"])))

    def measure(model: PreTrainedModel) -> float:
        given = generation.answer(
            model, tokenizer, references.prompts, manifest["max_new_tokens"], manifest["batch_size"]
        )
        return fmean(wwb.similarity(encoder, references.answers, given))

    return measure
