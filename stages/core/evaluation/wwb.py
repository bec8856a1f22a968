"""WhoWhatBench's measures of how far one model's answers are from another's."""

from difflib import SequenceMatcher
from pathlib import Path
from statistics import fmean

from sentence_transformers import SentenceTransformer
from transformers import PreTrainedTokenizerBase

from stages.core.model import onednn

Scores = dict[str, list[float]]  # under WWB's name for each measure, one value per prompt


def load_encoder(folder: Path) -> SentenceTransformer:
    """Returns the sentence encoder, on the CPU."""
    onednn.use(encoder := SentenceTransformer(str(folder), device="cpu"))
    return encoder


def similarity(
    encoder: SentenceTransformer, references: list[str], answers: list[str]
) -> list[float]:
    """Returns the cosine between the sentence embeddings of each answer and its reference."""
    vectors = encoder.encode(
        references + answers, batch_size=16, normalize_embeddings=True, show_progress_bar=False
    )
    cosines = (vectors[: len(references)] * vectors[len(references) :]).sum(-1)
    return [float(cosine) for cosine in cosines]


def divergence(
    tokenizer: PreTrainedTokenizerBase, references: list[str], answers: list[str]
) -> Scores:
    """Returns FDT, the tokens before the first divergence, and SDT, the unmatched tokens."""
    expected = [tokenizer.encode(text) for text in references]
    given = [tokenizer.encode(text) for text in answers]
    first, unmatched, share = zip(*map(_compare, expected, given), strict=True)
    mean_length = fmean(map(len, expected)) or 1
    return {
        "FDT": list(first),
        "SDT": list(unmatched),
        "FDT norm": [tokens / mean_length for tokens in first],
        "SDT norm": list(share),
    }


def _compare(reference: list[int], answer: list[int]) -> tuple[float, float, float]:
    if not answer:  # All of the reference is missing.
        return 0, len(reference), float(bool(reference))
    # WWB aligns with difflib, whose first block can differ from the common prefix.
    runs = SequenceMatcher(a=reference, b=answer).get_matching_blocks()
    agreed = runs[0].size if runs[0].a == runs[0].b == 0 else 0
    unmatched = len(answer) - sum(run.size for run in runs)
    return agreed, unmatched, unmatched / len(answer)


def score(
    encoder_folder: Path,
    tokenizer: PreTrainedTokenizerBase,
    references: list[str],
    answers: list[str],
) -> Scores:
    """Returns the similarity and the divergences of each answer."""
    similarities = similarity(load_encoder(encoder_folder), references, answers)
    return {"similarity": similarities} | divergence(tokenizer, references, answers)
