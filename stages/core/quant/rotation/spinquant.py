"""The work of the `rotate` stage: draw the rotations, learn them if asked, and check them."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stages.core.data import batches
from stages.core.model import devices, loading
from stages.core.model.ranks import Ranks
from stages.core.pipeline import artifacts, checks
from stages.core.pipeline.resuming import RunInputs
from stages.core.quant.rotation import cayley, fusion, low_bit_forward, residual_roles
from stages.core.quant.rotation.fusion import Matrices
from stages.core.quant.rotation.settings import Rotate
from stages.core.train import loop, objectives, session
from stages.core.train.settings import Finetune

# Spelt out, since the defaults of a section are in no stage's key.
_SCHEDULE: dict[str, Any] = {
    "warmup": 0.1,
    "schedule": "linear",
    "weight_decay": 0.0,
    "max_grad_norm": 1.0,
}


@dataclass(frozen=True)
class Job:
    """The model, and the parameters that decide its rotations."""

    checkpoint: Path
    settings: Rotate
    seed: int
    data: objectives.Data
    group_size: int
    symmetric: bool
    folder: Path  # for the result


def draw(job: Job, device: torch.device) -> None:
    """Writes random Hadamard rotations, once they are seen to leave the logits as they were."""
    _write(job, _checked(job, None, device))


def learn(job: Job, inputs: RunInputs, where: devices.Placement, ranks: Ranks) -> None:
    """Learns rotations from a random start, with rounding simulated, and writes the best."""
    rotate = job.settings
    checks.require_even_split("rotate.batch_size", rotate.batch_size, ranks.count)
    shared = rotate.model_dump(include=Finetune.model_fields.keys() & Rotate.model_fields.keys())
    settings = Finetune(**shared, **_SCHEDULE)
    if ranks.leads:
        _checked(job, None, where.device)
        artifacts.clear(job.folder)
    ranks.barrier()
    curves = artifacts.curves_in(job.folder)
    rounding = partial(
        low_bit_forward.fake_quantize_weight,
        bits=rotate.weight_bits,
        group_size=job.group_size,
        symmetric=job.symmetric,
    )
    with session.run(inputs, settings, curves, where, ranks) as (saved, history):
        model = loading.load_on_host(job.checkpoint, where.dtype)
        start = fusion.random(residual_roles.find(model), job.seed)
        learner = cayley.learner(model, start, rounding, where, ranks)
        train, check = objectives.build(learner, job.data)
        with low_bit_forward.low_bits(model, rotate.activation_bits, rotate.kv_bits):
            best = loop.train(
                learner,
                train,
                check,
                settings,
                rotate.lr,
                job.seed,
                history,
                checkpoints=saved,
                steps=rotate.steps,
            )
        del model, learner, train, check
        matrices = ranks.gather_to_leader(best.state.weights)
        if ranks.leads:
            _write(job, _checked(job, matrices, where.device), step=best.step, **best.scores)


def _checked(job: Job, matrices: Matrices | None, device: torch.device) -> Matrices:
    """Returns those given, or else the random start, once they are seen to keep the logits."""
    if matrices is None:
        skeleton = loading.skeleton(loading.load_config(job.checkpoint))
        matrices = fusion.random(residual_roles.find(skeleton), job.seed)
    tokens = batches.collate(job.data.validation, [0], devices.CPU.device).tokens
    error = fusion.check_streamed(job.checkpoint, matrices, tokens, device)
    print(f"the rotated float model gives the original's logits within {error:.1e}")
    return matrices


def _write(job: Job, matrices: Matrices, **notes: float) -> None:
    fusion.write(job.folder, matrices, method=job.settings.method, **notes)
