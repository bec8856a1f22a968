"""Tunes the student, and keeps the best state. After an interruption it goes on where it was."""

from functools import partial
from pathlib import Path

from transformers import PreTrainedModel

from stages.core import (
    artifacts,
    compressed,
    launching,
    models,
    params,
    paths,
    pins,
    processes,
    resuming,
    running,
    selecting,
    tasks,
    trainer,
)
from stages.core.learner import Learner
from stages.core.ranks import Ranks
from stages.core.schema import Finetune, Params
from stages.core.student import Student


def main() -> None:
    inputs = running.inputs("finetune")
    p = params.load()
    for folder in (paths.TOKENS, paths.TEACHER, paths.COMPRESSED, paths.SELECTION):
        artifacts.read_manifest(folder)
    settings = p.finetune
    work = partial(_tune, inputs, settings, p.lr, p.seed, p.compress.lora_rank)
    launching.run("finetune", work, settings.processes, settings.sharding == "fsdp", p.runtime)


def _tune(
    inputs: running.Inputs,
    settings: Finetune,
    lr: float,
    seed: int,
    lora_rank: int,
    where: models.Placement,
    ranks: Ranks,
) -> None:
    processes.require_even_split("finetune.batch_size", settings.batch_size, ranks.count)
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    curves = paths.LOSS_CURVE, paths.VALIDATION_CURVE
    start = artifacts.read_manifest(paths.COMPRESSED)
    plain_lora = not start["layouts"] and settings.trainable == "adapters"
    student: Learner
    with resuming.run(inputs, settings, curves, where, ranks, params.wandb(Params)) as (
        saved,
        history,
    ):
        if plain_lora:
            from stages.core import lora  # PEFT takes seconds to import

            student = lora.learner(_float(checkpoint, where), lora_rank, seed, where, ranks)
        else:
            model, full = models.load_on_host(checkpoint, where.dtype), settings.trainable == "full"
            student = Student(model, compressed.read(paths.COMPRESSED), where, ranks, full)
        training, validation = tasks.of(
            student, settings.objective, settings.temperature, settings.ce_weight
        )
        similarity = selecting.similarity_measure(paths.SELECTION, checkpoint)
        frozen = _frozen_share(settings, start.get("init")) if start["layouts"] else 0.0
        best = trainer.train(
            student, training, validation, settings, lr, seed, history, similarity, frozen, saved
        )
        tensors, weights = ranks.collect(best.state.quantizers), ranks.collect(best.state.weights)
        if ranks.leads:
            if plain_lora:
                weights = lora.merged(_float(checkpoint, models.CPU), lora_rank, weights)
            artifacts.clear(paths.TUNED)
            state = compressed.State(tensors, weights)
            compressed.write_state(paths.TUNED, state, epoch=best.epoch, validation=best.scores)
    kept = f"the state after epoch {best.epoch}" if best.epoch else "the untuned state"
    print(f"kept {kept}, the best by {settings.select_by}")


def _float(checkpoint: Path, where: models.Placement) -> PreTrainedModel:
    model = models.load_on_host(checkpoint, where.dtype)
    weights = compressed.read(paths.COMPRESSED).weights
    compressed.apply_weights(model, {name: one.to(model.dtype) for name, one in weights.items()})
    return model


def _frozen_share(settings: Finetune, init: str | None) -> float:
    if settings.frozen_share != "auto":
        return settings.frozen_share
    if init != "gptq" or settings.trainable == "full":
        return 0.0
    # A code that flips undoes what GPTQ did to make up for its error. Only something new to learn
    # is worth that.
    teaches_itself = pins.read(paths.TEACHER_PIN) == pins.read(paths.MODEL_PIN)
    return 1.0 if settings.objective == "distill" and teaches_itself else 0.5


if __name__ == "__main__":
    running.run(
        main,
        "Lower finetune.microbatch_size, set finetune.gradient_checkpointing to true, lower "
        "data.seqlen or compress.lora_rank, or with several GPUs set finetune.sharding to fsdp.",
    )
