"""Tunes a quantized model, and returns what that changes in it.

It learns through NNCF's quantizers, and then with frozen codes. Either may have all the steps. Each
phase keeps its unfinished work apart, and a resumed run passes quickly through a finished one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

from stages.core.model import devices
from stages.core.model.ranks import Ranks
from stages.core.model.streaming import Changes
from stages.core.quant import activations
from stages.core.quant.artifact import QuantizedModel
from stages.core.train import objectives, stacked_experts, student
from stages.core.train.checkpoints import Best, Checkpoints
from stages.core.train.phases import Phases
from stages.core.train.student import Student
from stages.core.train.trainable import scales

# A model that only refines GPTQ's result must gain this share of its validation loss. Less is
# within the noise of a few sequences, and would cost another export and evaluation.
_WORTH_KEEPING = 0.01


@dataclass(frozen=True)
class Start:
    """The quantized model, and what it was made from."""

    model: QuantizedModel
    init: str
    lora_rank: int
    was_tuned_in_float: bool  # in the steps that come before the frozen ones
    refines: bool  # It teaches itself, after GPTQ.
    checkpoint: Callable[[], PreTrainedModel]  # maps it anew
    source: Changes  # gives the float weights that were rounded
    narrows_vectors: bool = False  # The export holds them in the checkpoint's dtype.


def run(
    start: Start,
    phases: Phases,
    saved: Checkpoints,
    where: devices.Placement,
    ranks: Ranks,
) -> Best:
    """Returns the best state, as changes to `start`. Only the leader is sure to have them."""
    for name, tensor in start.model.tensors.items():
        ranks.require_rows(name, tensor.scales)
    settings, best, learned = phases.settings, None, QuantizedModel()
    earlier = len(phases.history.entries)
    if phases.frozen_share < 1 and not start.was_tuned_in_float:
        best = phases.first(_through_quantizers(start, phases, where, ranks), saved)
        best, learned, saved = replace(best, state=learned), best.state, saved.within("frozen")
        devices.free_memory()
    if phases.frozen_share or not best:
        best = _with_frozen_codes(start, learned, phases, saved, best, where, ranks)

    first = phases.history.entries[earlier]
    is_noise = best.scores["loss"] > (1 - _WORTH_KEEPING) * first.values["loss"]
    if best.step == first.step or (start.refines and settings.select_by == "loss" and is_noise):
        return Best(0, first.values, QuantizedModel(), first.step)
    return replace(best, state=(learned | best.state).with_fp16_scales())


def _with_frozen_codes(
    start: Start,
    learned: QuantizedModel,
    phases: Phases,
    saved: Checkpoints,
    best: Best | None,
    where: devices.Placement,
    ranks: Ranks,
) -> Best:
    codes, members = start.model | learned, stacked_experts.Members()
    model = start.checkpoint()
    vector_dtype = model.dtype if start.narrows_vectors else torch.float32
    activations.round_inputs(codes.applied_to(model), codes.tensors)
    if where.device.type == "cuda" and devices.autocast_dtype(where.device) == torch.bfloat16:
        codes, members = stacked_experts.stack(model, codes)  # An older GPU has no such products.
    working_bytes = objectives.least_bytes(model, where, phases.data)
    streamed = student.streamed_codes(model, codes, where, ranks, working_bytes)
    tuned = scales.FrozenCodes(model, codes, where.device, ranks, streamed, vector_dtype)
    learner = Student(model, codes, tuned, where, ranks, True, working_bytes, streamed)
    best = phases.second(learner, saved, best)
    changes = stacked_experts.unstack(scales.with_codes(best.state, codes), members)
    return replace(best, state=changes)


def _through_quantizers(
    start: Start, phases: Phases, where: devices.Placement, ranks: Ranks
) -> Student:
    from stages.core.train.trainable import quantizers  # NNCF takes seconds to import

    model, codes, full = start.checkpoint(), start.model, phases.settings.trainable == "full"
    rotated = start.source(model)
    sources = quantizers.sources(codes.applied_to(model), codes, start.init, rotated, full)
    tuned = quantizers.ThroughQuantizers(
        codes, sources, start.lora_rank, phases.seed, full, where.device, ranks
    )
    working_bytes = objectives.least_bytes(model, where, phases.data)
    return Student(model, codes, tuned, where, ranks, not full, working_bytes)
