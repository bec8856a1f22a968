"""The one training loop: accumulate, step, validate, keep the best."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel

from stages.core import batches, models
from stages.core.compressed import State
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


@dataclass(frozen=True)
class Best:
    epoch: int  # 0 is the untuned state
    scores: dict[str, float]
    state: State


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
) -> Best:
    """Returns the best validated state: by `similarity` if it is given, else by loss.

    The last `frozen_share` of the steps start from the best state so far, with its codes frozen.
    """
    if settings.gradient_checkpointing:
        student.enable_gradient_checkpointing()
    plan = _plan(len(training.examples), settings, seed)
    switch = round(len(plan) * (1 - frozen_share))
    epoch_ends = {epoch: step for step, epoch, _ in plan}

    def validate(epoch: int, step: int, best: Best | None) -> Best:
        scores = {"loss": mean_loss(student.model, validation, settings.microbatch_size)}
        _require_finite(scores["loss"], "validation loss", step)
        if similarity:
            scores["similarity"] = similarity(student.model)
        history.record("validation", step, epoch, scores)
        tqdm.write(f"epoch {epoch}: " + ", ".join(f"{k} {v:.5f}" for k, v in scores.items()))
        if best is None or _merit(scores) > _merit(best.scores):
            return Best(epoch, scores, student.state())
        return best

    best = validate(0, 0, None)
    with tqdm(total=len(plan), desc="finetune", unit="step") as progress:
        for frozen, phase in [(False, plan[:switch]), (True, plan[switch:])]:
            if not phase:
                continue
            if frozen:
                student.freeze_codes(best.state)
            optimizer = make_optimizer(student, settings, lr)
            factor = partial(rate_factor, total=len(phase), settings=settings)
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
            for step, epoch, indices in phase:
                values = take_step(student, optimizer, training, indices, settings)
                _require_finite(values["loss"], "loss", step)
                _require_finite(values["grad_norm"], "gradient", step)
                history.record(
                    "train", step, epoch, values | {"lr": optimizer.param_groups[0]["lr"]}
                )
                schedule.step()
                progress.set_postfix(loss=f"{values['loss']:.4f}", refresh=False)
                progress.update()
                if step in (switch, epoch_ends[epoch]):
                    best = validate(epoch, step, best)
    return best


def _plan(count: int, settings: Finetune, seed: int) -> list[tuple[int, int, list[int]]]:
    """Each step's number, its epoch and its examples."""
    plan: list[tuple[int, int, list[int]]] = []
    for epoch in range(1, settings.epochs + 1):
        order = np.random.default_rng([seed, epoch]).permutation(count).tolist()
        for start in range(0, count, settings.batch_size):
            plan.append((len(plan) + 1, epoch, order[start : start + settings.batch_size]))
    return plan


def make_optimizer(student: Student, settings: Finetune, lr: float) -> torch.optim.Optimizer:
    groups = student.parameter_groups(lr, settings.scale_lr)
    return torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)


def rate_factor(done: int, total: int, settings: Finetune) -> float:
    """The share of the full rates for the step after `done` steps. No step gets 0."""
    warmup = round(settings.warmup * total)
    if done < warmup:
        return (done + 1) / warmup
    progress = (done - warmup) / max(1, total - warmup)
    decays = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress}
    return decays.get(settings.schedule, 1.0)


def take_step(
    student: Student,
    optimizer: torch.optim.Optimizer,
    task: Task,
    indices: Sequence[int],
    settings: Finetune,
) -> dict[str, float]:
    """One optimizer step on the examples `indices`. The model has the new weights afterwards."""
    loss = accumulate(student, task, indices, settings.microbatch_size)
    trained = [tensor for group in optimizer.param_groups for tensor in group["params"]]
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
    tokens = sum(int(task.examples[index].scored.sum()) for index in indices)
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
    results = [
        task.objective(model, batch)
        for batch in batches.by_length(task.examples, everything, batch_size, model.device)
    ]
    return float(sum(loss for loss, _ in results)) / sum(count for _, count in results)


def _merit(scores: dict[str, float]) -> tuple[float, float]:
    return scores.get("similarity", 0.0), -scores["loss"]


def _require_finite(value: float, what: str, step: int) -> None:
    if not math.isfinite(value):
        raise UserError(
            f"the {what} is {value} at step {step}, so training has stopped. "
            "Lower lr and finetune.scale_lr, or set runtime.dtype to fp32."
        )
