"""Generates through a model's own `generate`, for OpenVINO and for layers that hold a state."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import (
    DynamicCache,
    LogitsProcessorList,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    StoppingCriteriaList,
)

from stages.core.model import forward, loading
from stages.core.model.rows import Chooser, Job
from stages.core.model.slots import CacheWithoutStates

_GREEDY = {"do_sample": False, "num_beams": 1, "use_cache": True}
_STATES_IN_CACHE = hasattr(DynamicCache, "has_previous_state")


def token_bytes(model: Any) -> int:
    """Returns about the most that one token takes in the KV cache."""
    itemsize = model.dtype.itemsize if isinstance(model, PreTrainedModel) else 4
    return loading.cached_numbers(model.config) * itemsize


def run(model: Any, tokenizer: PreTrainedTokenizerBase, job: Job, size: int) -> None:
    """Finishes the job's rows, up to `size` at a time. A batch lasts as long as its last row."""
    numbers = sorted(job.unfinished)
    prompts = [job.rows[number].prompt for number in numbers]
    # A row that has reached its limit still takes positions, which the model may not have.
    reach = max(map(len, prompts)) + max(job.rows[number].limit for number in numbers)
    overruns = reach > max(job.longest, loading.context_length(model.config) or reach)
    for places in batches(model, prompts, size, job.longest, by_length=overruns):
        batch = [numbers[place] for place in places]
        rows = [job.rows[number] for number in batch]
        inputs, limits = _padded(model, [row.prompt for row in rows]), [row.limit for row in rows]
        width, choose = inputs["input_ids"].shape[1], Chooser(job, batch, max(limits), model.device)
        lengths = width + torch.tensor(limits, device=model.device)
        chooses = any(row.temperature or row.is_prose for row in rows)
        output = model.generate(
            **inputs,
            **_GREEDY,
            tokenizer=tokenizer,
            max_new_tokens=max(limits),
            eos_token_id=job.ends or None,
            pad_token_id=job.ends[0] if job.ends else 0,
            logits_processor=LogitsProcessorList([partial(_force, choose, width)] * chooses),
            stopping_criteria=StoppingCriteriaList([partial(_is_full, lengths)]),
        )
        for number, tokens in zip(batch, output[:, width:].tolist(), strict=True):
            job.add(number, tokens, None)
            if number in job.unfinished:  # A stop string has ended it.
                job.finish(number)


def _force(choose: Chooser, width: int, tokens: Tensor, logits: Tensor) -> Tensor:
    """Leaves greedy search no choice but the chooser's."""
    chosen = choose(logits, tokens.shape[1] - width)
    return logits.fill_(-torch.inf).scatter_(1, chosen, 0.0)


def _is_full(lengths: Tensor, tokens: Tensor, *_: Any, **__: Any) -> Tensor:
    return lengths <= tokens.shape[1]


def batches(
    model: Any, prompts: list[list[int]], size: int, longest: int, by_length: bool = False
) -> Iterator[list[int]]:
    """Yields the prompts' numbers, in batches in which each gets the answer that it would alone."""
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    size = 1 if model.generation_config.stop_strings else size  # They end a whole batch.
    groups, extremes = [order], [prompts[index] for index in order[:1] + order[-1:]]
    uneven = size > 1 and len(set(map(len, extremes))) > 1
    if uneven and (
        by_length or rescales_positions(model, longest) or _sees_padding(model, *extremes)
    ):
        groups = [list(same) for _, same in itertools.groupby(order, lambda i: len(prompts[i]))]
    return (group[at : at + size] for group in groups for at in range(0, len(group), size))


def rescales_positions(model: Any, longest: int) -> bool:
    """Whether RoPE changes its frequencies, for the whole batch, once one row is that long."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    key = "original_max_position_embeddings"
    limit = rope.get(key) or getattr(config, key, None) or longest
    return rope.get("rope_type") == "longrope" and longest > limit


def _sees_padding(model: Any, short: list[int], long: list[int]) -> bool:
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
    return not all(forward.relative_error(padded[0], exact[0]) < noise for exact, padded in steps)


def _padded(model: Any, rows: list[list[int]]) -> dict[str, Any]:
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
        inputs["past_key_values"] = CacheWithoutStates(config=model.config)
    return inputs
