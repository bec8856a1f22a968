"""The rows that a model generates, and how each one's next token is chosen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stages.core.model import devices

_TOP_K = 50


@dataclass(frozen=True)
class Row:
    """A prompt and how to continue it. No other row has a say in what it becomes."""

    prompt: list[int]
    limit: int  # of new tokens
    temperature: float = 0.0  # 0: greedy
    seed: int = 0
    is_prose: bool = False  # It takes no special token, and so never ends early.

    @cached_property
    def draws(self) -> NDArray[np.float32]:
        """One random number from 0 to 1 for each new token."""
        return np.random.default_rng([self.seed, *self.prompt]).random(self.limit, np.float32)


@dataclass(frozen=True)
class Job:
    """Rows, with the tokens that each has so far. Work on it can stop and go on at any point."""

    rows: Sequence[Row]
    ends: list[int]  # the tokens that end a row
    special: list[int]  # the tokens that prose may not have
    on_finish: Callable[[], object]
    written: list[list[int]]
    unfinished: set[int]

    def tokens(self, number: int) -> list[int]:
        """Returns a row's prompt, and what has been written after it."""
        return self.rows[number].prompt + self.written[number]

    @cached_property
    def longest(self) -> int:
        """The most tokens that a row can come to."""
        return max(len(row.prompt) + row.limit for row in self.rows)

    def add(
        self, number: int, tokens: list[int], is_stop: Callable[[list[int]], bool] | None
    ) -> None:
        """Adds tokens to a row, as far as it goes."""
        written = self.written[number]
        for token in tokens:
            written.append(token)
            is_over = token in self.ends or len(written) == self.rows[number].limit
            if is_over or (is_stop and is_stop(self.tokens(number))):
                self.finish(number)
                return

    def finish(self, number: int) -> None:
        """Marks a row as finished."""
        self.unfinished.remove(number)
        self.on_finish()


class Chooser:
    """Chooses the next `steps` tokens of some rows on the device, with no wait of the host."""

    def __init__(self, job: Job, numbers: list[int], steps: int, device: torch.device) -> None:
        def on_device(values: Any) -> Tensor:
            return devices.moved(torch.tensor(values), device)

        rows = [job.rows[number] for number in numbers]
        self._banned = self._sampling = None
        if job.special and any(row.is_prose for row in rows):
            self._banned = on_device(job.special), on_device([[row.is_prose] for row in rows])
        if any(row.temperature for row in rows):
            draws = np.zeros((len(rows), steps), np.float32)  # 0 takes the likeliest token.
            for place, (number, row) in enumerate(zip(numbers, rows, strict=True)):
                coming = row.draws[len(job.written[number]) :][: steps if row.temperature else 0]
                draws[place, : len(coming)] = coming
            temperatures = [[float(row.temperature or 1)] for row in rows]
            self._sampling = on_device(draws), on_device(temperatures)

    def __call__(self, logits: Tensor, step: int) -> Tensor:
        """Returns the tokens, [rows, 1], for fp32 logits, which it may overwrite."""
        if self._banned:
            forbid(logits, *self._banned)
        if not self._sampling:
            return logits.argmax(-1, keepdim=True)
        draws, temperatures = self._sampling
        top = logits.topk(min(_TOP_K, logits.shape[-1]))
        cumulative = (top.values / temperatures).softmax(-1).cumsum(-1)
        ranks = (cumulative < draws[:, step, None] * cumulative[:, -1:]).sum(-1, keepdim=True)
        return top.indices.gather(1, ranks)


def forbid(logits: Tensor, tokens: Tensor, in_rows: Tensor) -> None:
    """Rules out these tokens in the rows for which `in_rows`, [rows, 1], is true."""
    logits.index_copy_(1, tokens, logits.index_select(1, tokens).masked_fill(in_rows, -torch.inf))
