"""Tunes the adapter, and keeps the best. After an interruption it goes on where it was."""

from dataclasses import replace
from functools import partial

import torch
from transformers import PreTrainedModel

from stages.core import params, paths, running
from stages.core.embedding import base_models, cases, evaluation, prompt_tokens
from stages.core.embedding.base_models import TorchEmbedder
from stages.core.embedding.embedder import Prompter
from stages.core.embedding.infonce import InfoNCE
from stages.core.embedding.settings import Finetune, Lora, Params
from stages.core.model import devices
from stages.core.model.ranks import Ranks
from stages.core.pipeline import artifacts, pins, torchrun
from stages.core.train import loop, session
from stages.core.train.trainable import peft_lora

PARAMS = "lr seed runtime lora finetune"


def main() -> None:
    inputs = running.inputs()
    p = params.load_as(Params)
    settings = p.finetune
    work = partial(_tune, inputs, settings, p.lora, p.lr, p.seed)
    torchrun.run(inputs.stage, work, settings.processes, settings.sharding == "fsdp", p.runtime)


def _tune(
    inputs: running.Inputs,
    settings: Finetune,
    adapters: Lora,
    lr: float,
    seed: int,
    where: devices.Placement,
    ranks: Ranks,
) -> None:
    pin, shared = pins.read(paths.MODEL_PIN), settings.for_trainer()
    ranks.on_leader(partial(artifacts.clear, paths.ADAPTER))
    curves = artifacts.curves_in(paths.ADAPTER)
    every = artifacts.read_manifest(paths.INTERIM_CASES)["every_steps"]
    prompter, interim = prompt_tokens.read_prompter(paths.PROMPTER), cases.read(paths.INTERIM_CASES)
    training, validation = (
        InfoNCE(
            *prompt_tokens.read_triplets(paths.TOKENS, part),
            settings.temperature,
            shared.batch_size,
        )
        for part in ("train", "validation")
    )
    validation = replace(
        validation, watch=partial(_watch, prompter, interim, settings.microbatch_size)
    )
    tracker = params.wandb(Params)
    with session.run(inputs, shared, curves, where, ranks, tracker) as (saved, history):
        model = base_models.load(pins.fetch(pin), adapters.base, where)
        torch.manual_seed(seed)
        wrapped = base_models.with_adapters(model, adapters)
        learner = peft_lora.of_adapters(model, where, ranks)
        best = loop.train(
            learner, training, validation, shared, lr, seed, history, checkpoints=saved, every=every
        )
        weights = ranks.gather_to_leader(best.state.weights)
        if ranks.leads:
            notes = {"base": adapters.base, "step": best.step, "validation": best.scores}
            base_models.write_adapter(paths.ADAPTER, wrapped, weights, pin, **notes)
    print(f"kept the adapter after step {best.step}, the best by validation loss")


def _watch(
    prompter: Prompter, interim: cases.Cases, batch_size: int, model: PreTrainedModel
) -> dict[str, float]:
    outcomes = evaluation.outcomes(TorchEmbedder(model, prompter), interim, batch_size)
    return evaluation.summary(outcomes, interim)


if __name__ == "__main__":
    running.run(
        main, "Lower finetune.microbatch_size, or set finetune.gradient_checkpointing to true."
    )
