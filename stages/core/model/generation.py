"""Batched generation, with a torch model or an OpenVINO one."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from stages.core.data import tokenization
from stages.core.errors import UserError
from stages.core.model import (
    attention,
    batching,
    decoding,
    generation_config,
    loading,
    padded_batches,
    slots,
)
from stages.core.model.batching import BatchSize
from stages.core.model.rows import Job, Row

LanguageModel = Any  # a Transformers model, or optimum's wrapper with the same `generate`


@torch.no_grad()
def generate(
    model: LanguageModel,
    tokenizer: PreTrainedTokenizerBase,
    rows: Sequence[Row],
    batch_size: BatchSize = "auto",
) -> list[list[int]]:
    """Returns the tokens that the model adds to each row. One that ends keeps its EOS.

    The batch size changes them only by float rounding. It is halved if memory runs out.
    """
    written: list[list[int]] = [[] for _ in rows]
    if not (unfinished := {number for number, row in enumerate(rows) if row.limit > 0}):
        return written
    stops = generation_config.stop_tokens
    ends = stops(model.generation_config.eos_token_id) or stops(tokenizer.eos_token_id)
    vocabulary = model.config.get_text_config().vocab_size
    ends, special = (
        [t for t in tokens if t < vocabulary] for tokens in (ends, _special(tokenizer))
    )
    with (
        attention.grouped_decoding(model),
        tqdm(total=len(unfinished), desc="generating", unit="prompt") as progress,
    ):
        job = Job(rows, ends, special, progress.update, written, unfinished)
        rescales = padded_batches.rescales_positions(model, job.longest)
        slot_bytes = None if rescales else slots.token_bytes_if_suited(model)
        if batch_size == "auto":
            token_bytes = slot_bytes or padded_batches.token_bytes(model)
            fitting = decoding.rows_that_fit(model, job, token_bytes)
            if not slot_bytes:  # `generate` reads all its prompts at once, and copies its cache.
                fitting = max(1, fitting // 2)
            batch_size = min(len(unfinished), fitting)
            progress.set_postfix(batch_size=batch_size)
        run = partial(decoding.run if slot_bytes else padded_batches.run, model, tokenizer, job)
        batching.Halving(min(batch_size, len(unfinished)), "rows").run(run)
    return written


def answer(
    model: LanguageModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: list[str],
    max_new_tokens: int,
    batch_size: BatchSize,
) -> list[str]:
    """Returns greedy answers, the same as those generated one at a time."""
    encoded = [tokenization.encode_prompt(tokenizer, prompt) for prompt in prompts]
    longest, context = max(map(len, encoded)), loading.context_length(model.config)
    if context and longest + max_new_tokens > context:
        raise UserError(
            f"the longest prompt has {longest} tokens, and with {max_new_tokens} new ones exceeds "
            f"the model's context of {context}. Shorten it, or lower max_new_tokens."
        )
    return complete(model, tokenizer, encoded, max_new_tokens, batch_size)


def complete(
    model: LanguageModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: list[list[int]],
    max_new_tokens: int,
    batch_size: BatchSize,
) -> list[str]:
    """Does as `answer`, for prompts that are tokens already."""
    answers = generate(model, tokenizer, [Row(p, max_new_tokens) for p in prompts], batch_size)
    return [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in answers]


def sample_tokens(
    model: LanguageModel,
    tokenizer: PreTrainedTokenizerBase,
    openings: list[list[int]],
    seqlen: int,
    batch_size: BatchSize,
    temperature: float,
    seed: int,
    room: int = 1,
) -> list[list[int]]:
    """Returns what the model adds to the `sampled_rows` of these openings."""
    rows = sampled_rows(openings, seqlen, temperature, seed, room)
    return generate(model, tokenizer, rows, batch_size)


def sampled_rows(
    openings: list[list[int]], seqlen: int, temperature: float, seed: int, room: int = 1
) -> list[Row]:
    """Returns rows that go on until they stop or have `seqlen` tokens, each with its own seed.

    However long an opening is, `room` tokens may be added.
    """
    return [
        Row(opening, max(seqlen - len(opening), room), temperature, seed << 32 | number)
        for number, opening in enumerate(openings)
    ]


def prose_rows(
    tokenizer: PreTrainedTokenizerBase, count: int, seqlen: int, temperature: float, seed: int
) -> list[Row]:
    """Returns rows for `count` texts of `seqlen` tokens outside any chat, each from a random word.

    The method is that of Liu et al., arXiv 2305.17888.
    """
    if not count:
        return []
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    ordinary = set(range(len(pieces))).difference(_special(tokenizer))
    words = sorted(t for t in ordinary if pieces[t].strip().istitle()) or sorted(ordinary)
    firsts = random.Random(seed).choices(words, k=count)
    openings = [[*tokenization.bos_prefix(tokenizer), first] for first in firsts]
    return [
        replace(row, is_prose=True) for row in sampled_rows(openings, seqlen, temperature, seed)
    ]


def texts(
    tokenizer: PreTrainedTokenizerBase, rows: Sequence[Row], written: list[list[int]]
) -> list[str]:
    """Returns what `generate` wrote as text, with special tokens. Prose has its first word too."""
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    return [
        decode(row.prompt[-1:] + tokens).lstrip() if row.is_prose else decode(tokens)
        for row, tokens in zip(rows, written, strict=True)
    ]


def _special(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    return sorted({*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder})
