"""Tunes the student, and keeps the best state. After an interruption it goes on where it was."""

from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from stages.core.base import artifacts, paths, pins
from stages.core.base.errors import UserText
from stages.core.distributed import world_size
from stages.core.distributed.ranks import Ranks
from stages.core.model import devices, loading
from stages.core.quant import artifact, conversion
from stages.core.quant.fq_state import Compressed, State
from stages.core.rotation import fusion
from stages.core.runner import params, stage, torchrun
from stages.core.runner.settings import Params
from stages.core.scoring import selection
from stages.core.train import loop, objectives, session
from stages.core.train.learner import Learner
from stages.core.train.settings import Finetune
from stages.core.train.student import Student


def main() -> None:
    inputs = stage.inputs("finetune")
    p = params.load()
    for folder in (paths.TOKENS, paths.TEACHER, paths.COMPRESSED, paths.SELECTION):
        artifacts.read_manifest(folder)
    settings = p.finetune
    work = partial(
        _tune, inputs, settings, p.lr, p.seed, p.compress.lora_rank, p.selection.batch_size
    )
    torchrun.run("finetune", work, settings.processes, settings.sharding == "fsdp", p.runtime)


def _tune(
    inputs: stage.Inputs,
    settings: Finetune,
    lr: float,
    seed: int,
    lora_rank: int,
    answers_at_once: int,
    where: devices.Placement,
    ranks: Ranks,
) -> None:
    world_size.require_even_split("finetune.batch_size", settings.batch_size, ranks.count)
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    curves = paths.LOSS_CURVE, paths.VALIDATION_CURVE
    tracker = params.wandb(Params)
    with session.run(inputs, settings, curves, where, ranks, tracker) as (saved, history):
        model, full = loading.load_mapped(checkpoint), settings.trainable == "full"
        rotated = fusion.stored_replacements(paths.ROTATION, model, where.device)
        start = conversion.for_tuning(paths.COMPRESSED, model, rotated, full)
        student: Learner
        if plain_lora := not start.layouts and not full:
            from stages.core.train.trainable import peft_lora  # PEFT takes seconds to import

            model = _float(checkpoint, start, where.dtype)
            student = peft_lora.learner(model, lora_rank, seed, where, ranks)
        else:
            on_the_fly = settings.gradient_checkpointing or not settings.epochs
            student = Student(model, start, where, ranks, full, on_the_fly)
        del model, rotated
        training, validation = objectives.build(
            student, settings.objective, settings.temperature, settings.ce_weight
        )
        similarity = selection.similarity_measure(paths.SELECTION, checkpoint, answers_at_once)
        frozen = _frozen_share(settings) if start.layouts else 0.0
        best = loop.train(
            student, training, validation, settings, lr, seed, history, similarity, frozen, saved
        )
        del student, training, validation
        state = State(*map(ranks.gather_to_leader, (best.state.quantizers, best.state.weights)))
        if ranks.leads:
            if not best.epoch:
                changes = artifact.QuantizedModel()
            elif plain_lora:
                model = _float(checkpoint, start, devices.CPU.dtype)
                merged = peft_lora.merged(model, lora_rank, state.weights)
                changes = artifact.QuantizedModel(weights=merged)
            else:
                changes = conversion.changes(start, state, loading.load_mapped(checkpoint))
            artifact.write(paths.TUNED, changes, epoch=best.epoch, validation=best.scores)
    kept: UserText = f"the state after epoch {best.epoch}" if best.epoch else "the untuned state"
    print(f"kept {kept}, the best by {settings.select_by}")


def _float(checkpoint: Path, start: Compressed, dtype: torch.dtype) -> PreTrainedModel:
    model = loading.load_on_host(checkpoint, dtype)
    loading.apply_weights(model, {name: one.to(model.dtype) for name, one in start.weights.items()})
    return model


def _frozen_share(settings: Finetune) -> float:
    if settings.frozen_share != "auto":
        return settings.frozen_share
    if (
        artifacts.read_manifest(paths.COMPRESSED).get("init") != "gptq"
        or settings.trainable == "full"
    ):
        return 0.0
    # A code that flips undoes what GPTQ did to make up for its error. Only something new to learn
    # is worth that.
    teaches_itself = pins.read(paths.TEACHER_PIN) == pins.read(paths.MODEL_PIN)
    return 1.0 if settings.objective == "distill" and teaches_itself else 0.5


if __name__ == "__main__":
    stage.run(
        main,
        "Lower finetune.microbatch_size, set finetune.gradient_checkpointing to true, lower "
        "data.seqlen or compress.lora_rank, or with several GPUs set finetune.sharding to fsdp.",
    )
