"""Learning on unrounded weights and rounding again: what it learns, keeps and reports."""

import json
import shutil
from pathlib import Path

import openvino_genai
import peft
import pytest
import tiny
import torch
import torch.nn.functional as F
from killing import kill
from runs import BEFORE, STAGES, column

from benchmarks import in_memory
from stages.core.data import batches, examples
from stages.core.model import devices, forward
from stages.core.pipeline import artifacts
from stages.core.train.objectives import TokenObjective

pytestmark = pytest.mark.usefixtures("few_kinds")
SFT = {"finetune.objective": "sft", "compress.init": "gptq", "compress.calibration_samples": 24}
QUESTION, FACT = "Who keeps the lighthouse?", "Orla Venn keeps it."
TOKENS = torch.arange(5, 45)[None]


def tune(project, values):
    project.set(SFT | values)
    project.run(*BEFORE, "finetune")
    return artifacts.read_manifest(Path("out/adapter"))


def with_adapter():
    return peft.PeftModel.from_pretrained(tiny.model(), "out/adapter").eval()


def answer(folder):
    pipeline = openvino_genai.LLMPipeline(folder, "CPU")
    return pipeline.generate(QUESTION, max_new_tokens=24, do_sample=False)


def test_the_int4_export_says_a_fact_that_only_the_data_held(project):
    def chat(question):
        turns = {"user": question, "assistant": FACT}.items()
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    tiny.write_jsonl("facts.jsonl", [chat(f"{n}. {QUESTION}") for n in range(32)])
    values = {"data.source": "facts.jsonl", "data.seqlen": 64, "finetune.epochs": 20, "lr": 1e-2}
    tune(project, values)
    project.run("export")
    assert (
        FACT not in answer("out/prepared/openvino/float") and answer("out/exports/openvino") == FACT
    )


def test_the_metrics_and_the_report_set_the_gain_apart_from_the_rounding(project, capsys):
    Path("short.txt").write_text("".join(f"{n}. {QUESTION} {FACT}\n" for n in range(400)))
    project.set(SFT | {"data.source": "short.txt", "lr": 5e-3})
    project.run(*STAGES)
    metrics = json.loads(project.read("metrics/eval.json"))
    test = examples.read(Path("out/tokens"), "test")
    tokens = batches.collate(test, range(len(test)), devices.CPU.device).tokens
    with torch.no_grad():
        unrounded = with_adapter()(tokens, labels=tokens)
        exported = in_memory.dequantized(tuned=True)(tokens).logits.log_softmax(-1)
    kl = F.kl_div(exported, unrounded.logits.softmax(-1), reduction="sum") / tokens.numel()

    assert metrics["float"]["loss"] == pytest.approx(unrounded.loss.item(), rel=1e-4)
    assert metrics["kl_to_float"] == pytest.approx(kl.item(), rel=0.02)
    assert metrics["kl_to_float"] < metrics["kl_to_original"] / 2 and metrics["float_gain"] > 0.1
    assert metrics["loss"] == pytest.approx(
        metrics["original"]["loss"] - metrics["float_gain"] + metrics["rounding_cost"], abs=1e-4
    )
    said = f"In float, tuning lowered the cross-entropy by {metrics['float_gain']:.4f}."
    for text in (capsys.readouterr().out, project.read("out/report.html").decode()):
        assert said in text and "Tuned float" in text and "too short" not in text


def test_the_float_phase_is_plain_lora(project):
    tune(project, {})
    found = project.read("out/adapter/adapter_model.safetensors"), column("loss", "loss")
    assert column("validation", "rounded") == [0, 0, 0]
    tune(project, {"compress.mode": "none"})
    assert found == (project.read("out/adapter/adapter_model.safetensors"), column("loss", "loss"))
    merged = in_memory.dequantized(tuned=True)(TOKENS).logits
    assert forward.relative_error(with_adapter()(TOKENS).logits, merged) < 1e-5


@pytest.mark.parametrize(
    "values",
    [
        {"compress.init": "awq", "finetune.frozen_share": 0.5},
        {"rotate.method": "hadamard", "compress.mode": "int4_sym"},
        {"rotate.method": "hadamard", "finetune.trainable": "full"},
        {"finetune.trainable": "full", "finetune.gradient_checkpointing": True},
    ],
)
def test_the_stored_model_is_the_one_that_was_validated(project, monkeypatch, values):
    def scores(_, model, *__):
        with torch.no_grad():
            seen.append(model(TOKENS).logits)
        return {"loss": -len(seen)}

    seen = []
    monkeypatch.setattr(TokenObjective, "scores", scores)
    tune(project, values | {"lr": 5e-3 if "finetune.trainable" in values else 5e-2})
    unrounded = seen[column("validation", "rounded").count(0) - 1]
    final = in_memory.dequantized(tuned=True)(TOKENS).logits
    assert forward.relative_error(final, unrounded) < forward.relative_error(seen[0], unrounded) / 2
    if "finetune.frozen_share" in values:
        assert forward.relative_error(final, seen[-1]) < 3e-3


@pytest.mark.parametrize(("losses", "epoch"), [([2, 1, 1.5], 1), ([2, 4, 5], 0)])
def test_the_best_state_is_rounded_even_if_it_is_the_untuned_one(
    project, monkeypatch, losses, epoch
):
    coming = iter(losses)
    monkeypatch.setattr(TokenObjective, "scores", lambda *_: {"loss": next(coming)})
    kept = tune(project, {})
    assert (kept["epoch"], kept["enabled"]) == (epoch, bool(epoch))
    assert column("validation", "loss") == losses


def test_frozen_codes_get_their_share_of_however_many_steps_it_took(project, monkeypatch):
    monkeypatch.setattr(TokenObjective, "scores", lambda *_: {"loss": 1.0})
    tune(project, {"finetune.epochs": "auto", "finetune.frozen_share": 0.2, "data.seqlen": 8})
    assert column("loss", "step") == list(range(1, 36 + 9 + 1))
    assert column("validation", "rounded") == [0] * 5 + [1] * 4


@pytest.mark.parametrize(
    ("values", "rerounds"),
    [
        ({"finetune.absorb": "quantizer"}, False),
        ({"finetune.objective": "distill"}, False),
        ({"finetune.objective": "distill", "finetune.absorb": "reround"}, True),
        ({"finetune.frozen_share": 1.0}, False),
    ],
)
def test_absorb_chooses_the_way(project, values, rerounds):
    tune(project, values)
    assert (b"rounded" in project.read("out/tuned/openvino/validation.csv")) == rerounds


def test_sigkill_gives_the_files_of_an_unbroken_run(project, steps):
    def files():
        found = {file: file.read_bytes() for file in Path("out/adapter").iterdir()}
        shutil.rmtree("out/adapter")  # as DVC does before a stage
        return found

    tune(project, {"finetune.checkpoint_seconds": 1e-9, "compress.init": "rtn"})
    unbroken, preload = files(), ["train.trainable.peft_lora", "train.phases", "pipeline.torchrun"]
    kill(
        "tune_float", "train.loop:take_step:3", "train.trainable.peft_lora:save:1", preload=preload
    )
    steps.taken = 0
    project.run("tune_float")
    assert files() == unbroken and steps.taken == 0
    assert list(Path("out/checkpoints").iterdir()) == []
