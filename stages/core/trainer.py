"""The one training loop: accumulate, step, validate, keep the best, checkpoint, resume."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel

from stages.core import batches, interrupts, models, optimizing
from stages.core.checkpoints import Best, Checkpoints, Progress
from stages.core.errors import UserError
from stages.core.examples import Examples
from stages.core.history import History
from stages.core.schema import Finetune
from stages.core.student import Student

Objective = Callable[[PreTrainedModel, batches.Batch], tuple[Tensor, int]]  # summed loss, tokens
Similarity = Callable[[PreTrainedModel], float]


@dataclass(frozen=True)
class Task:
    examples: Examples
    objective: Objective


def train(
    student: Student,
    training: Task,
    validation: Task,
    settings: Finetune,
    lr: float,
    seed: int,
    history: History,
    similarity: Similarity | None = None,
    frozen_share: float = 0.0,
    checkpoints: Checkpoints | None = None,
) -> Best:
    """Returns the best validated state: by `similarity` if it is given, else by loss.

    The last `frozen_share` of the steps start from the best state so far, with its codes frozen.
    """
    if settings.gradient_checkpointing:
        student.enable_gradient_checkpointing()
    plan = _plan(len(training.examples), settings, seed)
    switch = round(len(plan) * (1 - frozen_share))
    epoch_ends = {epoch: step for step, epoch, _ in plan}
    validate = partial(_validate, student, validation, settings, history, similarity)

    torch.manual_seed(seed)
    if at := checkpoints.load() if checkpoints else None:
        print(f"resuming after step {at.step} of {len(plan)}")
        for entry in at.history:
            history.record(*entry)
    else:
        at = Progress(0, validate(0, 0, None), None, {}, [])

    with (
        tqdm(total=len(plan), initial=at.step, desc="finetune", unit="step") as bar,
        interrupts.watched(patient=checkpoints is not None) as interrupted,
    ):
        for frozen, first, end in [(False, 0, switch), (True, switch, len(plan))]:
            if at.step >= end:
                continue
            if frozen:
                at.frozen_from = at.frozen_from or at.best
                student.freeze_codes(at.frozen_from.state)
            optimizer = optimizing.make_optimizer(student, settings, lr)
            if at.step > first:
                optimizing.restore(optimizer, at.tensors)
                student.refresh()
            for step, epoch, indices in plan[at.step : end]:
                factor = optimizing.rate_factor(step - 1 - first, end - first, settings)
                optimizing.set_rates(optimizer, factor)
                values = take_step(student, optimizer, training, indices, settings)
                _require_finite(values["loss"], "loss", step)
                _require_finite(values["grad_norm"], "gradient", step)
                history.record("train", step, epoch, values | {"lr": lr * factor})
                bar.set_postfix(loss=f"{values['loss']:.4f}", refresh=False)
                bar.update()
                at.step, at.tensors = step, {}
                if milestone := step in (switch, epoch_ends[epoch]):
                    at.best = validate(epoch, step, at.best)
                stopping = interrupted()
                if checkpoints and (milestone or stopping or checkpoints.due()):
                    tensors = optimizing.snapshot(optimizer)
                    checkpoints.save(replace(at, tensors=tensors, history=history.entries))
                    del tensors
                if stopping:
                    raise KeyboardInterrupt
    return at.best


def _validate(
    student: Student,
    task: Task,
    settings: Finetune,
    history: History,
    similarity: Similarity | None,
    epoch: int,
    step: int,
    best: Best | None,
) -> Best:
    """Returns the student's state if that is better than `best`."""
    scores = {"loss": mean_loss(student.model, task, settings.microbatch_size)}
    _require_finite(scores["loss"], "validation loss", step)
    if settings.objective == "sft":
        scores["perplexity"] = math.exp(min(scores["loss"], 700))
    if similarity:
        scores["similarity"] = similarity(student.model)
    history.record("validation", step, epoch, scores)
    tqdm.write(f"epoch {epoch}: " + ", ".join(f"{k} {v:.5f}" for k, v in scores.items()))
    if best is None or _merit(scores) > _merit(best.scores):
        return Best(epoch, scores, student.state(), step)
    return best


def _plan(count: int, settings: Finetune, seed: int) -> list[tuple[int, int, list[int]]]:
    """Each step's number, its epoch and its examples."""
    plan: list[tuple[int, int, list[int]]] = []
    for epoch in range(1, settings.epochs + 1):
        order = np.random.default_rng([seed, epoch]).permutation(count).tolist()
        for start in range(0, count, settings.batch_size):
            plan.append((len(plan) + 1, epoch, order[start : start + settings.batch_size]))
    return plan


def take_step(
    student: Student,
    optimizer: torch.optim.Optimizer,
    task: Task,
    indices: Sequence[int],
    settings: Finetune,
) -> dict[str, float]:
    """One optimizer step on the examples `indices`. The model has the new weights afterwards."""
    loss = accumulate(student, task, indices, settings.microbatch_size)
    trained = optimizing.trained(optimizer)
    norm = torch.nn.utils.clip_grad_norm_(trained, settings.max_grad_norm or math.inf, foreach=True)
    optimizer.step()
    optimizer.zero_grad()
    student.refresh()
    return {"loss": float(loss), "grad_norm": float(norm)}


def accumulate(
    student: Student, task: Task, indices: Sequence[int], microbatch_size: int
) -> Tensor:
    """The mean loss per token. Its gradient is left on what is tuned.

    Nothing here waits for a GPU, so the next microbatch is prepared while it works on this one.
    """
    device = student.model.device
    tokens = max(1, sum(int(task.examples[index].scored.sum()) for index in indices))
    total = torch.zeros((), device=device)
    for batch in batches.by_length(task.examples, indices, microbatch_size, device):
        loss = task.objective(student.model, batch)[0] / tokens
        loss.backward()
        total += loss.detach()
    with models.tensor_cores():
        student.backpropagate()
    return total


@torch.no_grad()
def mean_loss(model: PreTrainedModel, task: Task, batch_size: int) -> float:
    everything = range(len(task.examples))
    total, tokens = torch.zeros((), device=model.device), 0
    for batch in batches.by_length(task.examples, everything, batch_size, model.device):
        loss, count = task.objective(model, batch)
        total, tokens = total + loss, tokens + count
    return float(total) / tokens


def _merit(scores: dict[str, float]) -> tuple[float, float]:
    return scores.get("similarity", 0.0), -scores["loss"]


def _require_finite(value: float, what: str, step: int) -> None:
    if not math.isfinite(value):
        raise UserError(
            f"the {what} is {value} at step {step}, so training has stopped. "
            "Lower lr and finetune.scale_lr, or set runtime.dtype to fp32."
        )
