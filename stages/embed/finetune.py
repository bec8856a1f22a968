"""Tunes the adapter, and keeps the best. After an interruption it goes on where it was."""

from dataclasses import replace
from functools import partial

import torch
from transformers import PreTrainedModel

from stages.core import (
    artifacts,
    launching,
    lora,
    models,
    params,
    paths,
    pins,
    resuming,
    running,
    trainer,
)
from stages.core.embedding import bases, cases, judging, prompting, schema
from stages.core.embedding import paths as own
from stages.core.embedding.contrast import Contrast
from stages.core.embedding.embedder import Prompter
from stages.core.embedding.torch_embedder import TorchEmbedder
from stages.core.ranks import Ranks


def main() -> None:
    inputs = running.inputs("embed.finetune")
    p = params.load_as(schema.Params)
    settings = p.finetune
    work = partial(_tune, inputs, settings, p.lora, p.lr, p.seed)
    launching.run(inputs.stage, work, settings.processes, settings.sharding == "fsdp", p.runtime)


def _tune(
    inputs: running.Inputs,
    settings: schema.Finetune,
    adapters: schema.Lora,
    lr: float,
    seed: int,
    where: models.Placement,
    ranks: Ranks,
) -> None:
    pin, loop = pins.read(paths.MODEL_PIN), settings.for_trainer()
    curves = paths.LOSS_CURVE, paths.VALIDATION_CURVE
    every = artifacts.read_manifest(own.INTERIM_CASES)["every_steps"]
    prompter, interim = prompting.read_prompter(own.PROMPTER), cases.read(own.INTERIM_CASES)
    training, validation = (
        Contrast(
            *prompting.read_triplets(paths.TOKENS, part), settings.temperature, loop.batch_size
        )
        for part in ("train", "validation")
    )
    validation = replace(validation, watch=partial(_watch, prompter, interim, loop.microbatch_size))
    tracker = params.wandb(schema.Params)
    with resuming.run(inputs, loop, curves, where, ranks, tracker) as (saved, history):
        model = bases.load(pins.fetch(pin), adapters.base, where)
        torch.manual_seed(seed)
        wrapped = bases.with_adapters(model, adapters)
        learner = lora.of_adapters(model, where, ranks)
        best = trainer.train(
            learner, training, validation, loop, lr, seed, history, checkpoints=saved, every=every
        )
        weights = ranks.collect(best.state.weights)
        if ranks.leads:
            notes = {"base": adapters.base, "step": best.step, "validation": best.scores}
            bases.write_adapter(own.ADAPTER, wrapped, weights, pin, **notes)
    print(f"kept the adapter after step {best.step}, the best by validation loss")


def _watch(
    prompter: Prompter, interim: cases.Cases, batch_size: int, model: PreTrainedModel
) -> dict[str, float]:
    outcomes = judging.outcomes(TorchEmbedder(model, prompter), interim, batch_size)
    return judging.summary(outcomes, interim)


if __name__ == "__main__":
    running.run(
        main, "Lower finetune.microbatch_size, or set finetune.gradient_checkpointing to true."
    )
