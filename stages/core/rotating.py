"""The work of the `rotate` stage: draw the rotations, learn them if asked, and check them."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from stages.core import (
    artifacts,
    batches,
    cayley,
    examples,
    models,
    paths,
    processes,
    resuming,
    rotations,
    simulation,
    tasks,
    trainer,
    wiring,
)
from stages.core.ranks import Ranks
from stages.core.rotations import Matrices
from stages.core.running import Inputs
from stages.core.schema import Finetune, Rotate


@dataclass(frozen=True)
class Job:
    checkpoint: Path
    settings: Rotate
    seed: int
    objective: Literal["distill", "sft"]
    group_size: int
    symmetric: bool


def draw(job: Job, device: torch.device) -> None:
    _write(job, _checked(job, None, device))


def learn(job: Job, inputs: Inputs, where: models.Placement, ranks: Ranks) -> None:
    own = job.settings
    processes.require_even_split("rotate.batch_size", own.batch_size, ranks.count)
    shared = own.model_dump(include=Finetune.model_fields.keys() & Rotate.model_fields.keys())
    settings = Finetune(**shared, objective=job.objective)
    if ranks.leads:
        _checked(job, None, where.device)
        artifacts.clear(paths.ROTATION)
    ranks.wait()
    curves = paths.ROTATION / "loss.csv", paths.ROTATION / "validation.csv"
    rounding = partial(
        simulation.rounded_weight,
        bits=own.weight_bits,
        group_size=job.group_size,
        symmetric=job.symmetric,
    )
    with resuming.run(inputs, settings, curves, where, ranks) as (saved, history):
        model = models.load_on_host(job.checkpoint, where.dtype)
        start = rotations.random(wiring.of(model), job.seed)
        learner = cayley.learner(model, start, rounding, where, ranks)
        train, check = tasks.of(learner, job.objective)
        with simulation.low_bits(model, own.activation_bits, own.kv_bits):
            best = trainer.train(
                learner,
                train,
                check,
                settings,
                own.lr,
                job.seed,
                history,
                checkpoints=saved,
                steps=own.steps,
            )
        del model, learner, train, check
        matrices = ranks.collect(best.state.weights)
        if ranks.leads:
            _write(job, _checked(job, matrices, where.device), step=best.step, **best.scores)


def _checked(job: Job, matrices: Matrices | None, device: torch.device) -> Matrices:
    """Those given, or else the random start."""
    model = models.load(job.checkpoint)
    matrices = matrices or rotations.random(wiring.of(model), job.seed)
    tokens = batches.collate(examples.read(paths.TOKENS, "validation"), [0], model.device).tokens
    error = rotations.check(model, matrices, tokens, device)
    print(f"the rotated float model gives the original's logits within {error:.1e}")
    return matrices


def _write(job: Job, matrices: Matrices, **notes: float) -> None:
    rotations.write(paths.ROTATION, matrices, method=job.settings.method, **notes)
