"""Batched generation, with a torch model or an OpenVINO one."""

import itertools
import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import (
    DynamicCache,
    LogitsProcessorList,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from stages.core.data import tokenization
from stages.core.errors import UserError
from stages.core.model import attention, forward, generation_config, loading

LanguageModel = Any  # a Transformers model, or optimum's wrapper with the same `generate`
_TOP_K = 50
_GREEDY = {"do_sample": False, "num_beams": 1, "use_cache": True}
_STATES_IN_CACHE = hasattr(DynamicCache, "has_previous_state")


class _CacheWithoutStates(DynamicCache):  # type: ignore[misc]
    """For a hybrid architecture with attention alone, on whose own cache this question raises."""

    def has_previous_state(self, layer_idx: int | None = None) -> bool:
        return False


def answer(
    model: LanguageModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: list[str],
    max_new_tokens: int,
    batch_size: int,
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
    batch_size: int,
) -> list[str]:
    """Does as `answer`, for prompts that are tokens already."""
    answers = _generate(model, tokenizer, prompts, batch_size, 0, max_new_tokens)
    return [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in answers]


def sample(
    model: LanguageModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: list[str],
    seqlen: int,
    batch_size: int,
    temperature: float,
    seed: int,
    room: int = 1,
) -> list[str]:
    """Does as `sample_tokens`, with texts. A completion that ends keeps its EOS."""
    encoded = [tokenization.encode_prompt(tokenizer, prompt) for prompt in prompts]
    how = seqlen, batch_size, temperature, seed, room
    completions = sample_tokens(model, tokenizer, encoded, *how)
    return [tokenizer.decode(tokens, clean_up_tokenization_spaces=False) for tokens in completions]


def sample_tokens(
    model: LanguageModel,
    tokenizer: PreTrainedTokenizerBase,
    openings: list[list[int]],
    seqlen: int,
    batch_size: int,
    temperature: float,
    seed: int,
    room: int = 1,
    **options: Any,
) -> list[list[int]]:
    """Returns what the model adds to each opening, until it stops or both make `seqlen`.

    However long the opening is, it may add `room` tokens.
    """
    torch.manual_seed(seed)
    options |= {"logits_processor": LogitsProcessorList([partial(_draw, temperature)])}
    return _generate(model, tokenizer, openings, batch_size, seqlen, room, **options)


def write_prose(
    model: LanguageModel,
    tokenizer: PreTrainedTokenizerBase,
    count: int,
    seqlen: int,
    batch_size: int,
    temperature: float,
    seed: int,
) -> list[str]:
    """Returns `count` texts of `seqlen` tokens outside any chat, each grown from one random word.

    The method is that of Liu et al., arXiv 2305.17888.
    """
    special = sorted({*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder})
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    ordinary = set(range(len(pieces))).difference(special)
    words = sorted(t for t in ordinary if pieces[t].strip().istitle()) or sorted(ordinary)
    firsts = random.Random(seed).choices(words, k=count)
    openings = [[*tokenization.bos_prefix(tokenizer), first] for first in firsts]
    how = seqlen, batch_size, temperature, seed
    rests = sample_tokens(model, tokenizer, openings, *how, suppress_tokens=special)
    return [
        tokenizer.decode([first, *rest], clean_up_tokenization_spaces=False).lstrip()
        for first, rest in zip(firsts, rests, strict=True)
    ]


def _draw(temperature: float, tokens: Tensor, logits: Tensor) -> Tensor:
    """Sample among the likeliest tokens, and leave greedy search no other choice.

    Transformers' own sampler draws a random number for every token of the vocabulary.
    """
    top = logits.topk(min(_TOP_K, logits.shape[-1]))
    drawn = top.indices.gather(1, (top.values / temperature).softmax(-1).multinomial(1))
    return logits.fill_(-torch.inf).scatter_(1, drawn, 0.0)


@torch.no_grad()
def _generate(
    model: LanguageModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: list[list[int]],
    batch_size: int,
    seqlen: int,
    room: int,
    **options: Any,
) -> list[list[int]]:
    config, stops = model.generation_config, generation_config.stop_tokens
    ends = stops(config.eos_token_id) or stops(tokenizer.eos_token_id)
    options |= _GREEDY | {"eos_token_id": ends or None, "pad_token_id": ends[0] if ends else 0}
    results: dict[int, list[int]] = {}
    with (
        attention.grouped_decoding(model),
        tqdm(total=len(prompts), desc="generating", unit="prompt") as progress,
    ):
        longest = max(seqlen, max(map(len, prompts), default=0) + room)
        for indices in _batches(model, prompts, batch_size, longest):
            inputs = _padded(model, [prompts[index] for index in indices])
            width = inputs["input_ids"].shape[1]
            options["max_new_tokens"] = max(seqlen - width, room)
            output = model.generate(**inputs, tokenizer=tokenizer, **options)
            for index, new in zip(indices, output[:, width:].tolist(), strict=True):
                end = next((i + 1 for i, token in enumerate(new) if token in ends), len(new))
                results[index] = new[:end]
            progress.update(len(indices))
    return [results[index] for index in range(len(prompts))]


def _batches(
    model: LanguageModel, prompts: list[list[int]], size: int, longest: int
) -> Iterator[list[int]]:
    """Yields the prompts' numbers, in batches in which each gets the answer that it would alone."""
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    size = 1 if model.generation_config.stop_strings else size  # They end a whole batch.
    groups, extremes = [order], [prompts[index] for index in order[:1] + order[-1:]]
    uneven = size > 1 and len(set(map(len, extremes))) > 1
    if uneven and (_rescales_positions(model, longest) or _sees_padding(model, *extremes)):
        groups = [list(same) for _, same in itertools.groupby(order, lambda i: len(prompts[i]))]
    return (one[start : start + size] for one in groups for start in range(0, len(one), size))


def _rescales_positions(model: LanguageModel, longest: int) -> bool:
    """Whether RoPE changes its frequencies, for the whole batch, once one row is that long."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    key = "original_max_position_embeddings"
    limit = rope.get(key) or getattr(config, key, None) or longest
    return rope.get("rope_type") == "longrope" and longest > limit


def _sees_padding(model: LanguageModel, short: list[int], long: list[int]) -> bool:
    """Whether the logits after `short` change when it shares a batch with `long`."""
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    options |= {"min_length": 0, "min_new_tokens": 0}
    alone, together = (
        model.generate(**_padded(model, rows), **_GREEDY, **options, pad_token_id=0)
        for rows in ([short], [short, long])
    )
    # After a tie the two may go on from different tokens.
    same = alone.sequences[0, len(short)] == together.sequences[0, len(long)]
    steps = zip(alone.logits, together.logits[: 2 if same else 1], strict=False)
    noise = 5e-2 if getattr(model, "dtype", None) == torch.bfloat16 else 5e-3
    return not all(forward.relative_error(found[0], exact[0]) < noise for exact, found in steps)


def _padded(model: LanguageModel, rows: list[list[int]]) -> dict[str, Any]:
    """Returns the inputs of `generate`.

    A row is padded with its own first token, so that a repetition penalty sees no new one.
    """
    width = max(map(len, rows))
    tokens = [row[:1] * (width - len(row)) + row for row in rows]
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    lists = {"input_ids": tokens, "attention_mask": mask}
    inputs: dict[str, Any] = {k: torch.tensor(v, device=model.device) for k, v in lists.items()}
    kinds = set(getattr(model.config, "layer_types", None) or ())
    if kinds == {"attention"} and isinstance(model, PreTrainedModel) and _STATES_IN_CACHE:
        inputs["past_key_values"] = _CacheWithoutStates(config=model.config)
    return inputs
