"""Has a model answer the held-out requests, and holds its replies against the expected ones."""

from pathlib import Path
from statistics import fmean

from stages.core import paths
from stages.core.data import requests, sizes
from stages.core.data.requests import Request
from stages.core.data.served import Served
from stages.core.evaluation import intervals
from stages.core.evaluation.predictions import Benchmark
from stages.core.model import generation, loading
from stages.core.model.batching import BatchSize
from stages.core.pipeline import artifacts, pins

_SPARE = 4  # tokens beyond the longest expected reply, for one that is spelt in others


def score(
    folder: Path, on: Benchmark, model: generation.LanguageModel, batch_size: BatchSize
) -> dict[str, float]:
    """Stores the model's greedy replies, and returns their scores."""
    asked, task = on.requests, on.task
    given, limit = _generate(on.served, model, asked, batch_size)
    right = [reply == request.expected for reply, request in zip(given, asked, strict=True)]
    scores = {"exact_match": fmean(right)}
    scores["exact_match_ci95"] = intervals.of_share(fmean(right), len(right))
    alike: list[float] = []
    if not task["are_short"] and on.encoder != pins.OFF:
        from stages.core.evaluation import wwb  # sentence-transformers takes seconds to import

        # A reply that was stopped at the limit is compared with as much of the expected one.
        expected = [r.expected[: len(r.expected) * limit // r.length] for r in asked]
        alike = wwb.similarity(wwb.load_encoder(pins.fetch(on.encoder)), expected, given)
        scores["reply_similarity"] = fmean(alike)
        scores["reply_similarity_ci95"] = intervals.half_width(alike)
    artifacts.write_record(folder / paths.REPLIES, replies=given, right=right, similarity=alike)
    return scores


def rights(folder: Path) -> dict[str, list[float]]:
    """Returns 1 for each right reply in `folder` and 0 for each other one."""
    if not (folder / paths.REPLIES).exists():
        return {}
    return {"exact_match": list(map(float, artifacts.read_record(folder / paths.REPLIES)["right"]))}


def _generate(
    served: Served, model: generation.LanguageModel, asked: list[Request], batch_size: BatchSize
) -> tuple[list[str], int]:
    """Returns the replies, and the length at which a wrong one is stopped."""
    tokenizer, endings = served.tokenizer(), served.generation.get("stop_strings", ())
    context = loading.context_length(model.config) or 2**31

    def answered(some: list[Request], length: int) -> list[str]:
        prompts = [request.prompt for request in some]
        length = max(1, min(length, context - max(map(len, prompts))))
        return generation.complete(model, tokenizer, prompts, length, batch_size)

    limit = min(sizes.of(model.config).answer, max(request.length for request in asked) + _SPARE)
    room = min(limit, context - max(len(request.prompt) for request in asked))
    replies = []
    for request, text in zip(asked, answered(asked, limit), strict=True):
        is_thinking = "<think>" in text and "</think>" not in text
        may_be_right = is_thinking or request.expected.startswith(requests.final(text))
        if request.length > room and may_be_right:
            (text,) = answered([request], request.length + _SPARE)
        for ending in endings:
            text = text.partition(ending)[0]
        replies.append(requests.final(text))
    return replies, limit
