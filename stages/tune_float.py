"""Tunes the float model, once for every size and format, or writes a marker. It can resume."""

from functools import partial
from typing import Any

from stages.core import params, paths, running
from stages.core.errors import UserError
from stages.core.pipeline import artifacts, pins
from stages.core.pipeline.settings import Params

PARAMS = "lr seed runtime finetune compress.lora_rank selection.batch_size run"


def main() -> None:
    inputs = running.inputs()
    p = params.load()
    teaches_data = p.run.trains and p.run.kind == "task"
    tunes_all_rows = p.finetune.trainable == "full" and p.run.frozen_share < 1
    if teaches_data and not p.run.tunes_in_float and not tunes_all_rows:
        _require_stops_are_learnt()
    if not p.run.tunes_in_float:
        artifacts.clear(paths.ADAPTER)
        artifacts.write_manifest(paths.ADAPTER, enabled=False)
        return
    from stages.core.pipeline import torchrun

    work, sharded = partial(_tune, inputs, p), p.finetune.sharding == "fsdp"
    torchrun.run("tune_float", work, p.finetune.processes, sharded, p.runtime)


def _untrained_tokens(model: Any) -> list[int]:
    from stages.core.data import examples
    from stages.core.model import loading
    from stages.core.train import float_tuning

    marks = model.tokenizer().added_tokens_decoder
    return float_tuning.untrained_tokens(
        loading.load_mapped(model.checkpoint), examples.read(paths.TOKENS, "train"), marks
    )


def _require_stops_are_learnt() -> None:
    from stages.core.data import served
    from stages.core.model import generation_config

    model = served.read(paths.PREFLIGHT, paths.MODEL_PIN)
    stops = generation_config.stop_tokens(model.generation.get("eos_token_id"))
    if untrained := sorted(set(stops) & set(_untrained_tokens(model))):
        raise UserError(
            f"the model has never learnt {model.tokenizer().decode(untrained[0])}, which ends a "
            "turn, and tuning the rounded model cannot teach it, so no answer would stop. Set "
            "finetune.absorb to reround, and finetune.frozen_share to auto."
        )


def _tune(inputs: running.Inputs, p: Params, where: Any, ranks: Any) -> None:
    from stages.core.data import served
    from stages.core.evaluation import answers
    from stages.core.model import generation_config, huggingface
    from stages.core.pipeline import checks
    from stages.core.train import float_tuning, objectives, session
    from stages.core.train.phases import Phases

    settings, base, folder = p.finetune, pins.read(paths.MODEL_PIN), paths.ADAPTER
    checks.require_even_split("finetune.batch_size", settings.batch_size, ranks.count)
    rank = p.compress.lora_rank if settings.trainable == "adapters" else None
    model = served.read(paths.PREFLIGHT, paths.MODEL_PIN)
    data = objectives.read_data(paths.TOKENS, paths.TEACHER)
    tokens = _untrained_tokens(model) if rank else []
    measure = answers.similarity_measure(
        paths.SELECTION, paths.SELECTION_ENCODER_PIN, model, p.selection.batch_size
    )
    frozen_share, tracker = p.run.frozen_share, params.wandb(Params)
    ranks.on_leader(partial(artifacts.clear, folder))
    curves = artifacts.curves_in(folder)
    with session.run(inputs, settings, curves, where, ranks, tracker) as (saved, history):
        history.labels = {"rounded": 0}
        phases = Phases(data, settings, p.lr, p.seed, frozen_share, 0, measure, history)
        learner = float_tuning.learner(base, rank, tokens, p.seed, where, ranks, data)
        best = phases.first(learner, saved)
        del learner
        if ranks.leads:
            if kept := bool(best.epoch):
                if rank:  # It has learnt its chats as this template renders them.
                    tokenizer, checkpoint = model.exported_tokenizer(), model.checkpoint
                    huggingface.save_tokenizer(folder, checkpoint, tokenizer)
                    huggingface.make_portable(folder, checkpoint)
                    artifacts.write_json(folder / generation_config.FILE, model.generation)
                float_tuning.save(folder, base, rank, tokens, best.state.weights)
            artifacts.write_manifest(folder, enabled=kept, epoch=best.epoch)
    print(history.outcome(best.epoch))


if __name__ == "__main__":
    running.run(
        main,
        "Lower data.seqlen or compress.lora_rank, or with several GPUs set finetune.sharding to "
        "fsdp and finetune.microbatch_size to 1.",
    )
