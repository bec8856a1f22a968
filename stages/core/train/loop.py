"""The one training loop: accumulate, step, validate, keep the best, checkpoint, resume.

Every rank runs all of it, on its own share of each batch.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel

from stages.core.base import signals
from stages.core.distributed import fsdp
from stages.core.distributed.ranks import Ranks
from stages.core.errors import UserError
from stages.core.model import devices
from stages.core.train import optimizers
from stages.core.train.checkpoints import Best, Checkpoints, Progress
from stages.core.train.history import History
from stages.core.train.learner import Learner
from stages.core.train.settings import Finetune

Similarity = Callable[[PreTrainedModel], float]


class Work(Protocol):
    """Items to learn from, with their objective. `size` is that of a microbatch."""

    def __len__(self) -> int: ...

    def losses(
        self, model: PreTrainedModel, indices: Sequence[int], size: int, ranks: Ranks
    ) -> Iterator[Tensor]:
        """Yields this rank's parts of the items' mean loss. Each goes backward before the next."""

    def scores(self, model: PreTrainedModel, size: int, ranks: Ranks) -> dict[str, float]:
        """Returns the mean `loss` of all items on all ranks, and whatever else is worth logging."""


def train(
    student: Learner,
    training: Work,
    validation: Work,
    settings: Finetune,
    lr: float,
    seed: int,
    history: History,
    similarity: Similarity | None = None,
    frozen_share: float = 0.0,
    checkpoints: Checkpoints | None = None,
    steps: int | None = None,
    every: int = 0,
    phases: tuple[bool, ...] = (False, True),
) -> Best:
    """Returns the best validated state: by `similarity` if it is given, else by loss.

    The last `frozen_share` of the steps start from the best state so far, with its codes frozen.
    `steps`, if it is given, stands in for the number of epochs. It validates at the end of each
    epoch and phase, and `every` so many steps. `phases` are those that this student takes, each
    given by whether its codes are frozen.
    """
    ranks = student.ranks
    if settings.gradient_checkpointing:
        student.enable_gradient_checkpointing()
    if student.model.device.type == "cpu":
        devices.keep_freed_memory()
    plan = _plan(len(training), settings, seed, steps)
    switch = round(len(plan) * (1 - frozen_share))
    epoch_ends = {epoch: step for step, epoch, _ in plan}
    spans = {False: (0, switch), True: (switch, len(plan))}
    check = partial(validate, student, validation, settings, history, similarity)

    if at := checkpoints.load() if checkpoints else None:
        print(f"resuming after step {at.step} of {len(plan)}")
        for entry in at.history[len(history.entries) :]:
            history.record(*entry)
    else:
        step = spans[phases[0]][0]
        at = Progress(step, check(plan[step - 1][1] if step else 0, step, None), None, {}, [])

    with (
        tqdm(total=len(plan), initial=at.step, unit="step", disable=not ranks.leads) as bar,
        signals.handled(patient=checkpoints is not None) as interrupted,
    ):
        for frozen in phases:
            first, end = spans[frozen]
            if at.step >= end:
                continue
            if frozen:
                at.frozen_from = at.frozen_from or at.best
                student.freeze_codes(at.frozen_from.state)
            optimizer = optimizers.make_optimizer(student, settings, lr)
            if at.step > first:
                optimizers.restore(optimizer, at.tensors)
                student.refresh()
            for step, epoch, indices in plan[at.step : end]:
                factor = optimizers.rate_factor(step - 1 - first, end - first, settings)
                optimizers.set_rates(optimizer, factor)
                entropy = np.random.SeedSequence([seed, step, ranks.index])
                torch.manual_seed(int(entropy.generate_state(1)[0]))
                values = take_step(student, optimizer, training, indices, settings)
                _require_finite(values["loss"], "loss", step)
                _require_finite(values["grad_norm"], "gradient", step)
                history.record("train", step, epoch, values | {"lr": lr * factor})
                bar.set_postfix(loss=f"{values['loss']:.4f}", refresh=False)
                bar.update()
                at.step, at.tensors = step, {}
                if milestone := step in (switch, epoch_ends[epoch]) or bool(
                    every and not step % every
                ):
                    at.best = check(epoch, step, at.best)
                stopping, due = ranks.any(interrupted(), bool(checkpoints and checkpoints.due()))
                if checkpoints and (milestone or stopping or due):
                    tensors = optimizers.snapshot(optimizer)
                    checkpoints.save(replace(at, tensors=tensors, history=history.entries))
                    del tensors
                if stopping:
                    raise KeyboardInterrupt
    return at.best


def validate(
    student: Learner,
    task: Work,
    settings: Finetune,
    history: History,
    similarity: Similarity | None,
    epoch: int,
    step: int,
    best: Best | None,
) -> Best:
    """Records the student's scores. Returns its state if that is better than `best`."""
    scores = task.scores(student.model, settings.microbatch_size, student.ranks)
    _require_finite(scores["loss"], "validation loss", step)
    if similarity:
        with torch.no_grad():
            scores["similarity"] = student.ranks.broadcast(fsdp.run(student.model, similarity))
    history.record("validation", step, epoch, scores)
    tqdm.write(
        f"epoch {epoch}, step {step}: " + ", ".join(f"{k} {v:.5f}" for k, v in scores.items())
    )
    if best is None or merit(scores) > merit(best.scores):
        return Best(epoch, scores, student.state(), step)
    return best


def _plan(
    count: int, settings: Finetune, seed: int, steps: int | None
) -> list[tuple[int, int, list[int]]]:
    """Each step's number, its epoch and its examples."""
    plan: list[tuple[int, int, list[int]]] = []
    starts = range(0, count, settings.batch_size)
    epochs = settings.epochs if steps is None else math.ceil(steps / len(starts))
    for epoch in range(1, epochs + 1):
        order = np.random.default_rng([seed, epoch]).permutation(count).tolist()
        for start in starts:
            plan.append((len(plan) + 1, epoch, order[start : start + settings.batch_size]))
    return plan[:steps]


def take_step(
    student: Learner,
    optimizer: torch.optim.Optimizer,
    task: Work,
    indices: Sequence[int],
    settings: Finetune,
) -> dict[str, float]:
    """Takes one optimizer step on the examples `indices`. Returns the loss and gradient norm."""
    loss = accumulate(student, task, indices, settings.microbatch_size)
    norm = optimizers.reduce_and_clip(optimizer, settings.max_grad_norm, student.ranks)
    optimizer.step()
    optimizer.zero_grad()
    student.refresh()
    return {"loss": float(loss), "grad_norm": float(norm)}


def accumulate(
    student: Learner, task: Work, indices: Sequence[int], microbatch_size: int
) -> Tensor:
    """Returns the mean loss, and leaves this rank's part of its gradient on what is tuned.

    Nothing here waits for a GPU, so the next microbatch is prepared while it works on this one.
    """
    model, ranks = student.model, student.ranks
    total = torch.zeros((), device=model.device)
    for loss in task.losses(model, indices, microbatch_size, ranks):
        (loss * ranks.count if ranks.sharded else loss).backward()  # FSDP takes the ranks' mean.
        total += loss.detach()
    with devices.tensor_cores():
        student.backpropagate()
    return ranks.all_reduce(total)


def merit(scores: dict[str, float]) -> tuple[float, float]:
    """Returns what orders validated states: the better one is the greater."""
    return scores.get("similarity", 0.0), -scores["loss"]


def _require_finite(value: float, what: str, step: int) -> None:
    if not math.isfinite(value):
        raise UserError(
            f"the {what} is {value} at step {step}, so training has stopped. "
            "Lower lr and the other rates, or set runtime.dtype to fp32."
        )
