"""How many tokens a run handles, and roughly how long that takes."""

import os
from dataclasses import dataclass

from transformers import PreTrainedConfig

from stages.core.data import sizes
from stages.core.data.settings import held_out
from stages.core.pipeline.model_sizes import Sizes
from stages.core.pipeline.settings import Params

# Weights that a token passes through in a second. That of a core is fitted to the default run. That
# of a GPU is a tenth of an A100's peak with TF32, and has not been measured.
_CORE_RATE, _GPU_RATE = 4.5e10, 8e12
# What each kind of work costs for a token, in forward passes.
_ROUNDING, _TRAINING, _GENERATING = 6.0, 4.0, 3.0
_EXPORT_SCORING, _EXPORT_GENERATING = 2.5, 6.0
_TOKENS_PER_ROUNDING = 4000  # The rounding itself costs as much as calibrating on so many.
_TOKENS_PER_EXPORT = 2000  # the same, for writing and checking an export
_USUAL_EPOCHS = 3
_TEST_TEXT_TOKENS, _STARTS_SECONDS = 10_000, 280


@dataclass(frozen=True)
class Workload:
    """Numbers of tokens, with every `auto` worked out."""

    seqlen: int  # taken to be that of whole conversations too
    train: int
    held_out: int
    calibration: int
    answer: int


def of(config: PreTrainedConfig, p: Params) -> Workload:
    """Returns the workload. All of the user's rows are taken for as many as the calibration has."""
    suited = sizes.of(config, p.data.seqlen, p.compress.calibration_samples)
    seqlen = suited.answer if p.data.source == "self" and p.data.seqlen == "auto" else suited.window
    need = p.training_need
    train = need.sequences * seqlen + need.calibrations * suited.calibration or suited.calibration
    return Workload(
        seqlen,
        train,
        sum(held_out(p.data).values()) * seqlen,
        min(suited.calibration, train) if p.data.mix == 0 else suited.calibration,
        suited.answer if p.wwb.max_new_tokens == "auto" else p.wwb.max_new_tokens,
    )


def seconds(model: Sizes, work: Workload, p: Params, gpu: bool) -> float:
    """Returns a rough time for the whole run. Exports are always scored on the CPU."""
    answers, scored = p.wwb.samples * work.answer, _TEST_TEXT_TOKENS + work.held_out
    route, roundings = p.run, len(p.export.formats)
    epochs = (
        (1 if not route.learns else _USUAL_EPOCHS)
        if p.finetune.epochs == "auto"
        else p.finetune.epochs
    )
    written = (work.train + work.held_out) * (p.data.source == "self")
    written += (
        max(0, work.calibration - sizes.WRITTEN_TOKENS)
        * (not p.compress.is_plain)
        * (p.data.mix != 0)
    )
    on_device = (
        _GENERATING * (written + answers)
        + _ROUNDING * roundings * (work.calibration + _TOKENS_PER_ROUNDING)
        + (1 + _TRAINING * epochs) * work.train
        + scored
    )
    exports = 1 + (bool(epochs) and route.learns and not route.tunes_in_float)
    on_cpu = (exports + 1) * _EXPORT_SCORING * scored + exports * _EXPORT_GENERATING * answers
    on_cpu += 4 * _TOKENS_PER_EXPORT
    cpu_rate = _CORE_RATE * len(os.sched_getaffinity(0))
    per_weight = on_device / (_GPU_RATE if gpu else cpu_rate) + on_cpu / cpu_rate
    return _STARTS_SECONDS + model.active * per_weight
