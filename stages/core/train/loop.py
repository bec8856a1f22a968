"""The one training loop: accumulate, step, validate, keep the best, checkpoint, resume.

Every rank runs all of it, on its own share of each batch.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel

from stages.core.errors import UserError
from stages.core.model import devices, fsdp
from stages.core.model.ranks import Ranks
from stages.core.pipeline import resuming
from stages.core.train import memory, optimizers, schedule
from stages.core.train.checkpoints import Best, Checkpoints, Progress
from stages.core.train.history import History
from stages.core.train.learner import Learner
from stages.core.train.settings import Finetune

Similarity = Callable[[PreTrainedModel], float]
_ALL = slice(None)


class Work(Protocol):
    """Items to learn from, with their objective. `size` is that of a microbatch."""

    ranks_exchange: ClassVar[bool]  # whether they wait for each other within `losses`

    def __len__(self) -> int: ...

    def longest(self) -> int:
        """Returns the most tokens in a sequence."""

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
    checkpoints: Checkpoints,
    similarity: Similarity | None = None,
    steps: int | None = None,
    every: int = 0,
    span: slice = _ALL,
    best: Best | None = None,
) -> Best:
    """Returns the best validated state: by `similarity` if it is given, else by loss.

    `steps`, if it is given, stands in for the number of epochs. It takes the `span` of those steps,
    and validates at its end, after each epoch, and `every` so many steps. It also validates first,
    unless it is given that result as `best`.
    """
    ranks = student.ranks
    if on_cpu := student.model.device.type == "cpu":
        devices.keep_freed_memory()
    plan = schedule.make(len(training), settings, seed, steps, span)

    def checked(epoch: int, step: int, best: Best | None) -> Best:
        scores = validate(student, validation, fit, history, similarity, epoch, step)
        if best and merit(scores) <= merit(best.scores):
            return best
        return Best(epoch, scores, student.state(), step)

    optimizer = optimizers.make_optimizer(student, settings, lr)
    at, asked = checkpoints.load(student.grids), memory.asked_for(settings, student)
    # On a CPU a resumed run is exact, so it does not choose anew by what is free today.
    is_chosen = at and at.memory.get("asked") == asked and on_cpu
    chosen = memory.Choice(*at.memory["chosen"]) if at and is_chosen else None
    fit = fitted(student, [training, validation], settings, chosen)
    print(f"training in {fit.choice}")
    if at:
        print(f"resuming after step {at.step} of {plan.total}")
        for entry in at.history[len(history.entries) :]:
            history.record(*entry)
        optimizers.restore(optimizer, at.tensors)
        student.refresh()
    done = at.step if at else plan.first
    best = at.best if at else best or checked(plan.epoch_of(plan.first), plan.first, None)
    del at

    with (
        tqdm(
            total=plan.total, initial=done, unit="step", disable=None if ranks.leads else True
        ) as bar,
        resuming.signals_handled(patient=True) as interrupted,
    ):
        for step, epoch, indices, factor, validates in plan.steps(done, history.entries):
            optimizers.set_rates(optimizer, factor)
            entropy = np.random.SeedSequence([seed, step, ranks.index])
            torch.manual_seed(int(entropy.generate_state(1)[0]))
            values = take_step(student, optimizer, training, indices, settings, fit)
            if on_cpu:
                devices.release_gaps()
            _require_finite(values["loss"], "loss", step)
            _require_finite(values["grad_norm"], "gradient", step)
            history.record("train", step, epoch, values | {"lr": lr * factor})
            bar.set_postfix(loss=f"{values['loss']:.4f}", refresh=False)
            bar.update()
            if milestone := validates or bool(every and not step % every):
                best = checked(epoch, step, best)
            stopping, due = ranks.any(interrupted(), checkpoints.due())
            if milestone or stopping or due:
                tensors, choice = optimizers.snapshot(optimizer), list(fit.choice)
                notes = {"asked": asked, "chosen": choice}
                checkpoints.save(Progress(step, best, tensors, history.entries, notes))
            if stopping:
                raise KeyboardInterrupt
    return best


def fitted(
    student: Learner, tasks: Sequence[Work], settings: Finetune, choice: memory.Choice | None = None
) -> memory.Fit:
    """Fits the student to the memory, as `choice` says or else as the settings allow."""
    ranks = student.ranks
    choice = choice or memory.choose(student, settings, lambda: max(t.longest() for t in tasks))
    in_lockstep = ranks.sharded or (ranks.count > 1 and tasks[0].ranks_exchange)
    return memory.Fit(student, choice, may_repeat=not in_lockstep)


def validate(
    student: Learner,
    task: Work,
    fit: memory.Fit,
    history: History,
    similarity: Similarity | None,
    epoch: int,
    step: int,
) -> dict[str, float]:
    """Records and returns the student's scores."""
    scores = fit.run(lambda size: task.scores(student.model, size, student.ranks))
    _require_finite(scores["loss"], "validation loss", step)
    if similarity:
        with torch.no_grad():
            scores["similarity"] = student.ranks.broadcast(fsdp.run(student.model, similarity))
    history.record("validation", step, epoch, scores)
    tqdm.write(
        f"epoch {epoch}, step {step}: " + ", ".join(f"{k} {v:.5f}" for k, v in scores.items())
    )
    return scores


def take_step(
    student: Learner,
    optimizer: torch.optim.Optimizer,
    task: Work,
    indices: Sequence[int],
    settings: Finetune,
    fit: memory.Fit | None = None,
) -> dict[str, float]:
    """Takes one optimizer step on the examples `indices`. Returns the loss and gradient norm."""
    fit = fit or fitted(student, [task], settings)
    loss = fit.run(partial(accumulate, student, task, indices))
    fit.agree()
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
