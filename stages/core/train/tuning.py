"""Tunes a quantized model by one of three routes, and returns what that changes in it.

The parts of a route keep their unfinished work apart. A resumed run passes quickly through those
that it has finished.
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from stages.core import paths
from stages.core.base import artifacts, digests, resuming
from stages.core.data import batches, examples
from stages.core.errors import UserError
from stages.core.model import blocks, devices, streaming, tuned_float
from stages.core.quant import artifact, compression, layouts
from stages.core.quant.artifact import QuantizedModel
from stages.core.train import loop
from stages.core.train.checkpoints import Checkpoints
from stages.core.train.learners import Learners
from stages.core.train.phases import Phases
from stages.core.train.settings import Route

# A model that only refines GPTQ's result must gain this share of its validation loss. Less is
# within the noise of a few sequences, and would cost another export and evaluation.
_WORTH_KEEPING = 0.01


@dataclass(frozen=True)
class Outcome:
    """The state to keep. Only the leader is sure to have its tensors."""

    epoch: int  # 0 is the untuned state
    scores: dict[str, float]
    changes: QuantizedModel
    whole: bool = False  # The changes then stand in for the untuned model, and do not add to it.


def choose_route(start: QuantizedModel, learners: Learners, other_teacher: bool) -> Route:
    """Returns the route that the settings ask for, or the nearest that this model can take."""
    settings, init = learners.settings, _init() if start.tensors else None
    adaptable = any(map(layouts.is_tuned, start.schemes().values()))
    route = settings.route(init, adaptable, other_teacher)
    if route.way != "reround" or init == "gptq" or _can_round(learners):
        return route
    cause = "GPTQ cannot run this model's blocks one at a time"
    if settings.absorb == "reround":
        raise UserError(f"{cause}, so it cannot round it again. Set finetune.absorb to quantizer.")
    print(f"{cause}, so it learns through the quantizers")
    return settings.model_copy(update={"absorb": "quantizer"}).route(init, adaptable, other_teacher)


def run(
    route: Route, start: QuantizedModel, learners: Learners, phases: Phases, saved: Checkpoints
) -> Outcome:
    """Returns the best state that can be exported, and keeps a tuned float model beside it."""
    for name, tensor in start.tensors.items():
        learners.ranks.require_rows(name, tensor.scales)
    way = {"float": _in_float, "quantizer": _in_place, "reround": _reround}[route.way]
    outcome = way(start, learners, phases, saved)
    if outcome.epoch and route.refines and learners.settings.select_by == "loss":
        untuned = next(row.values for row in phases.history.entries if row.curve == "validation")
        if outcome.scores["loss"] > (1 - _WORTH_KEEPING) * untuned["loss"]:
            outcome = Outcome(0, untuned, QuantizedModel())
    changes = outcome.changes.with_fp16_scales() if outcome.epoch else QuantizedModel()
    return replace(outcome, changes=changes)


def _in_float(
    start: QuantizedModel, learners: Learners, phases: Phases, saved: Checkpoints
) -> Outcome:
    best = phases.first(learners.in_float(start), saved)
    changes, adapters = best.state, learners.settings.trainable == "adapters"
    devices.free_memory()
    if learners.ranks.leads:
        kept = {}
        if best.epoch and adapters:
            learners.save_float(paths.ADAPTER, kept := best.state.weights)
            merged = tuned_float.replacements(
                paths.ADAPTER, learners.mapped(start), devices.CPU.device
            )
            changes = QuantizedModel(weights={name: make() for name, make in merged.items()})
        if start.weights or not kept:  # The adapter of a rotated model fits no checkpoint.
            learners.save_float(paths.ADAPTER, {})
    return Outcome(best.epoch, best.scores, changes)


def _in_place(
    start: QuantizedModel, learners: Learners, phases: Phases, saved: Checkpoints
) -> Outcome:
    """Learns through the quantizers, and then with frozen codes. Either may have all the steps."""
    best, learned = None, QuantizedModel()
    if phases.frozen_share < 1:
        best = phases.first(learners.through_quantizers(start, _init()), saved)
        best, learned, saved = replace(best, state=learned), best.state, saved.within("frozen")
        devices.free_memory()
    if phases.frozen_share or not best:
        student = learners.frozen(start | learned, learns=bool(learners.settings.epochs))
        best = phases.second(student, saved, best)
    if learners.ranks.leads:
        learners.save_float(paths.ADAPTER, {})
    return Outcome(best.epoch, best.scores, learned | best.state)


def _reround(
    start: QuantizedModel, learners: Learners, phases: Phases, saved: Checkpoints
) -> Outcome:
    """Learns on unrounded weights, rounds the result with GPTQ, and goes on with frozen codes."""
    history, ranks = phases.history, learners.ranks
    history.labels = {"rounded": 1}
    untuned = phases.validate(learners.frozen(start, learns=False))
    devices.free_memory()

    history.labels = {"rounded": 0}
    epoch = _learn_unrounded(learners, phases, saved.within("float"))
    devices.free_memory()

    # On a GPU, training again may end elsewhere. The work that follows belongs to one adapter.
    saved = saved.within(ranks.broadcast(digests.of(paths.ADAPTER)[-16:] if ranks.leads else ""))
    rounded = QuantizedModel()
    if epoch:
        work = saved.folder / "rounding"
        ranks.on_leader(partial(_round, start, learners, work))
        start = rounded = artifact.read(compression.result_in(work))
        devices.free_memory()

    history.labels = {"rounded": 1}
    student = learners.frozen(start, learns=bool(phases.frozen_share))
    best = phases.second(student, saved.within("frozen"))
    if loop.merit(best.scores) <= loop.merit(untuned):
        return Outcome(0, untuned, QuantizedModel())
    if best.step > phases.switch:  # Frozen codes have learned since the rounding.
        return Outcome(best.epoch, best.scores, rounded | best.state, whole=bool(epoch))
    return Outcome(epoch, best.scores, rounded, whole=bool(epoch))


def _learn_unrounded(learners: Learners, phases: Phases, saved: Checkpoints) -> int:
    """Stores the best float state, unless it is the untuned one. Returns its epoch."""
    original = QuantizedModel()  # It is not rotated, so the adapter fits the checkpoint.
    best = phases.first(learners.in_float(original), saved)
    if learners.ranks.leads:
        tuned, aim = best.state.weights if best.epoch else {}, learners.settings.aim.metric
        learners.save_float(paths.ADAPTER, tuned, rerounded=bool(tuned), aim=aim)
    return best.epoch


def _round(start: QuantizedModel, learners: Learners, work: Path) -> None:
    """Rounds the tuned float model to the schemes of `start`."""
    model, settings = learners.mapped(), learners.compress.model_copy(update={"init": "gptq"})
    device = (devices.CPU if settings.device == "cpu" else learners.where).device
    tuned = tuned_float.replacements(paths.ADAPTER, model, device)
    weights = learners.rotate(model, learners.where.device, tuned)
    calibration, work = examples.read(paths.CALIBRATION, "calibration"), resuming.reopened(work)
    print("rounding the tuned float model")
    compression.quantize(
        model, weights, calibration, settings, learners.seed, device, work, start.schemes()
    )


@torch.no_grad()
def _can_round(learners: Learners) -> bool:
    """Whether GPTQ can take the model, which is better known before the training than after."""
    first = batches.collate(examples.read(paths.TOKENS, "train"), [0], devices.CPU.device)
    return blocks.form_a_chain(streaming.stream(learners.mapped()), first)


def _init() -> str:
    return str(artifacts.read_manifest(paths.COMPRESSED)["init"])
