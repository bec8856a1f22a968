"""Has a model answer the held-out requests. `evaluate` grades what it has said."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from stages.core import paths
from stages.core.data import requests, sizes
from stages.core.data.requests import Request
from stages.core.data.spelling_out import END_OF_THOUGHT
from stages.core.evaluation import grading, reply_forms
from stages.core.evaluation.predictions import Benchmark
from stages.core.model import generation, generation_config, loading
from stages.core.model.batching import BatchSize
from stages.core.model.rows import Row
from stages.core.pipeline import artifacts, pins

# A reply may take so many times the expected one's tokens, and a few more: it may be laid out or
# worded otherwise. One that thinks, although the expected one does not, gets some whole answers.
_LONGER, _SPARE, _ANSWERS_TO_THINK = 2, 16, 4


def record(
    folder: Path, on: Benchmark, model: generation.LanguageModel, batch_size: BatchSize
) -> None:
    """Stores the model's greedy replies, with how near in meaning those of free text are."""
    tokenizer = on.served.tokenizer()
    form = reply_forms.derive(partial(requests.written, tokenizer, reply_forms.TOOLS))
    task = grading.task(on.requests, form)

    def cosines(expected: list[str], replies: list[str]) -> list[float]:
        from stages.core.evaluation import wwb  # sentence-transformers takes seconds to import

        return wwb.similarity(wwb.load_encoder(pins.fetch(on.encoder)), expected, replies)

    given, limits = _generate(model, tokenizer, on.requests, batch_size)
    for ending in on.served.generation.get("stop_strings", ()):
        given = [text.partition(ending)[0] for text in given]
    similarities = {"similarity": task.similarities(given, cosines)}
    if folder == on.original:
        similarities["similarity_of_guesses"] = task.similarities(task.guesses(), cosines)
    file = folder / paths.REPLIES
    artifacts.write_record(file, form=asdict(form), replies=given, limits=limits, **similarities)


def _generate(
    model: generation.LanguageModel,
    tokenizer: PreTrainedTokenizerBase,
    asked: list[Request],
    batch_size: BatchSize,
) -> tuple[list[str], list[int]]:
    """Returns the replies, and how many tokens each was allowed."""
    context, usual = loading.context_length(model.config) or 2**31, sizes.of(model.config).answer
    stops = generation_config.stop_tokens
    ends = stops(model.generation_config.eos_token_id) or stops(tokenizer.eos_token_id)
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    # A wrong reply is often another row's, and must finish to show what was confused.
    longest = min(usual, max(request["length"] for request in asked))

    def row(request: Request, more: int = 0) -> Row:
        limit = max(longest, _LONGER * request["length"]) + _SPARE + more
        return Row(request["prompt"], max(1, min(limit, context - len(request["prompt"]))))

    def is_thinking(number: int) -> bool:
        text = decode(rows[number].prompt[-8:] + written[number]).rpartition(END_OF_THOUGHT)[2]
        return "<think>" in text and written[number][-1] not in ends

    rows = list(map(row, asked))
    written = generation.generate(model, tokenizer, rows, batch_size)
    more = _ANSWERS_TO_THINK * usual
    longer = {n: row(request, more) for n, request in enumerate(asked) if is_thinking(n)}
    again = generation.generate(model, tokenizer, list(longer.values()), batch_size)
    for number, tokens in zip(longer, again, strict=True):
        rows[number], written[number] = longer[number], tokens
    replies = [str(decode(tokens[: len(tokens) - (tokens[-1] in ends)])) for tokens in written]
    return replies, [row.limit for row in rows]
