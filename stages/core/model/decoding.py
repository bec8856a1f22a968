"""Generates from one queue: a finished row leaves its slot, and a waiting one takes it."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
    RepetitionPenaltyLogitsProcessor,
    StopStringCriteria,
)

from stages.core.model import batching, devices, rows, streaming
from stages.core.model.rows import Job
from stages.core.model.slots import Slots

_MOST_ROWS = {"cuda": 512, "cpu": 128}  # Beyond these, a step's time grows with its rows.
_STEPS_BETWEEN_WAITS = 8  # On a GPU the host looks for finished rows only so often.
_PROMPT_TOKENS_PER_SLOT = 32  # in one pass over new prompts
_REFILL_SHARE = 8  # A pass over new prompts waits until one slot in so many is free.
_LOGIT_BYTES = 16  # A step holds a few copies of each logit.


def rows_that_fit(model: Any, job: Job, token_bytes: int) -> int:
    """Returns how many rows the free memory holds, if a token takes so much of the KV cache."""
    dtype = model.dtype if isinstance(model, PreTrainedModel) else torch.float32
    row_bytes = token_bytes * job.longest
    row_bytes += _PROMPT_TOKENS_PER_SLOT * batching.activation_bytes(model.config, dtype)
    row_bytes += _LOGIT_BYTES * model.config.get_text_config().vocab_size
    return batching.how_many_fit(row_bytes, model.device, _MOST_ROWS[model.device.type])


def run(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, job: Job, size: int) -> None:
    """Finishes the job's rows, up to `size` at a time."""
    # Rows that may take longest start first, so that few are left alone at the end.
    order = sorted(job.unfinished, key=lambda n: (-job.rows[n].limit, len(job.tokens(n)), n))
    waiting, slots = deque(order), Slots(model, size, job.longest, graphs=True)
    runs_ahead = model.device.type == "cuda" and not streaming.is_streamed(model)
    is_stop = _stop_string_test(model, tokenizer)
    live: list[int] = []  # the row in each slot
    while waiting or live:
        if size - len(live) >= max(1, size // _REFILL_SHARE):
            while waiting and len(live) < size:
                live += _admit(slots, job, waiting, len(live), size)
        left = max(job.rows[number].limit - len(job.written[number]) for number in live)
        steps = min(left, _STEPS_BETWEEN_WAITS if runs_ahead else 1)
        for number, tokens in zip(live, _decode(model, slots, job, live, steps), strict=True):
            job.add(number, tokens, is_stop)
        live = _close_gaps(slots, job, live)


def _admit(slots: Slots, job: Job, waiting: deque[int], first_slot: int, size: int) -> list[int]:
    """Reads some waiting prompts, each but for its last token, which the next step takes."""
    admitted: list[int] = []
    width = 0
    while waiting and first_slot + len(admitted) < size:
        width = max(width, len(job.tokens(waiting[0])))
        if admitted and width * (len(admitted) + 1) > _PROMPT_TOKENS_PER_SLOT * size:
            break
        admitted.append(waiting.popleft())
    slots.read(first_slot, [job.tokens(number)[:-1] for number in admitted])
    return admitted


def _decode(
    model: PreTrainedModel, slots: Slots, job: Job, live: list[int], steps: int
) -> list[list[int]]:
    """Returns the next `steps` tokens of each live row. Those past its end mean nothing."""
    config, device, last_position = model.generation_config, model.device, job.longest - 2
    texts = [job.tokens(number) for number in live]
    length, choose = max(map(len, texts)), rows.Chooser(job, live, steps, device)

    def column(values: list[int]) -> Tensor:
        return devices.moved(torch.tensor(values)[:, None], device)

    tokens, start = column([text[-1] for text in texts]), column([len(text) - 1 for text in texts])
    penalty = config.repetition_penalty not in (None, 1) and config.repetition_penalty
    if penalty:  # A row is padded with its own first token, so that the penalty sees no new one.
        padded = [text[:1] * (length - len(text)) + text for text in texts]
        history = devices.moved(torch.tensor(padded), device)
    if least := config.min_new_tokens if job.ends else None:
        ends, counts = column(job.ends)[:, 0], column([len(job.written[n]) for n in live])
    chosen: list[Tensor] = []
    for step in range(steps):
        positions = (start + step).clamp_(max=last_position)
        logits = slots.step(tokens, positions, min(length + step, last_position + 1))
        if penalty:
            seen = torch.cat([history, *chosen], 1)
            logits = RepetitionPenaltyLogitsProcessor(penalty)(seen, logits)
        if least:
            rows.forbid(logits, ends, counts + step < least)
        chosen.append(tokens := choose(logits, step))
    return torch.cat(chosen, 1).tolist()


def _close_gaps(slots: Slots, job: Job, live: list[int]) -> list[int]:
    """Moves the last rows into the slots of those that have finished. Returns the new order."""
    kept = [slot for slot, number in enumerate(live) if number in job.unfinished]
    sources = [slot for slot in kept if slot >= len(kept)]
    gaps = sorted(set(range(len(kept))).difference(kept))
    if gaps:
        slots.move(sources, gaps, max(len(job.tokens(live[slot])) for slot in sources))
    moved = dict(zip(gaps, sources, strict=True))
    return [live[moved.get(slot, slot)] for slot in range(len(kept))]


def _stop_string_test(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> Callable[[list[int]], bool] | None:
    strings = model.generation_config.stop_strings
    return partial(_ends_in, StopStringCriteria(tokenizer, strings)) if strings else None


def _ends_in(criteria: StopStringCriteria, tokens: list[int]) -> bool:
    return bool(criteria(torch.tensor([tokens[-criteria.maximum_token_len :]]), None))
