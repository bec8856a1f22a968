"""Tuning every weight, and tuning a model that stays in float."""

import json
import shutil
from pathlib import Path

import families
import pytest
import tiny
import torch
import transformers
from runs import BEFORE, STAGES
from students import assert_same

from benchmarks import in_memory
from stages.core.data import batches, examples
from stages.core.formats.openvino import runtime
from stages.core.model import devices, forward, loading, streaming, tuned_float
from stages.core.model.ranks import ALONE
from stages.core.pipeline import artifacts, pins
from stages.core.quant import artifact
from stages.core.quant.settings import Compress
from stages.core.train import loop
from stages.core.train.objectives import CrossEntropy, TokenObjective
from stages.core.train.trainable import full_weights, peft_lora

pytestmark = pytest.mark.usefixtures("few_kinds")
DATA = tiny.random_examples([20] * 4)
TOKENS = batches.collate(DATA, range(4), devices.CPU.device).tokens


def accumulate(learner):
    loop.accumulate(learner, TokenObjective(DATA, CrossEntropy(None)), range(4), 3)


def plain_gradients(model):
    model(TOKENS, labels=TOKENS).loss.mul(19 / 20).backward()  # The last position adds nothing.
    return {name: one.grad for name, one in model.named_parameters() if one.requires_grad}


def test_float_gradients_are_those_of_transformers():
    student = full_weights.of_all(tiny.model(), devices.CPU, ALONE)
    accumulate(student)
    found = {name: master.grad for name, master in student.tuned.masters.items()}
    assert_same(found, plain_gradients(tiny.model().requires_grad_(True)))


def test_gradients_pass_straight_through_the_quantizers():
    settings = Compress(init="rtn", group_size=32)
    start = in_memory.compress(tiny.model(), DATA, settings)
    student = in_memory.through_quantizers(tiny.model(), start, settings, full=True)
    accumulate(student)
    rounded = tiny.model()
    rounded.load_state_dict(student.model.state_dict())
    for name, expected in plain_gradients(rounded.requires_grad_(True)).items():
        found = student.tuned._sources[name].grad
        inside = found != 0  # A weight beyond its group's range gets none.
        assert inside.float().mean() > 0.95, name
        assert (found - expected)[inside].norm() <= 1e-4 * expected.norm(), name


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral", "granite_hybrid", "gemma3"])
def test_merged_adapters_equal_unmerged_ones(tmp_path, architecture):
    """The checkpoint is in bf16, to which the adapter must not be rounded."""
    checkpoint = tmp_path / "model"
    if architecture in families.ALL:
        families.save(checkpoint, architecture)
    else:
        tiny.model(architecture).bfloat16().save_pretrained(checkpoint)
    learner = peft_lora.learner(
        loading.load_mapped(checkpoint), 4, 0, devices.CPU, ALONE, working_bytes=0
    )
    for tensor in learner.parameter_groups(0, 0)[0]["params"]:
        tensor.data.normal_(std=0.05)
    skeleton = loading.skeleton(loading.load_config(checkpoint))
    pin = pins.Pin("local", str(checkpoint), "")
    peft_lora.save(tmp_path / "adapter", skeleton, 4, learner.state().weights, pin)
    artifacts.write_manifest(tmp_path / "adapter", enabled=True)
    model = loading.load_mapped(checkpoint)
    merged = tuned_float.replacements(tmp_path / "adapter", model, devices.CPU.device)
    with torch.no_grad():
        expected = learner.model(TOKENS).logits
    assert forward.relative_error(streaming.stream(model, merged)(TOKENS).logits, expected) < 1e-4
    assert forward.relative_error(loading.load(checkpoint)(TOKENS).logits, expected) > 0.1


@pytest.mark.parametrize(("architecture", "trainable"), [("llama", "full"), ("gpt2", "adapters")])
def test_a_float_result_is_the_model_of_the_next_run(project, tmp_path, architecture, trainable):
    project.set({"model": str(tiny.save(tmp_path / "first", architecture)), "data.samples": 64})
    project.set({"compress.mode": "none", "finetune.objective": "sft"})
    project.set({"finetune.trainable": trainable})
    project.run(*STAGES)
    metrics = json.loads(project.read("metrics/eval.json"))
    assert metrics["kl_to_float"] < 1e-4 and metrics["loss"] < 0.99 * metrics["original"]["loss"]

    saved = transformers.AutoModelForCausalLM.from_pretrained("out/float_model")
    before = tiny.model(architecture).state_dict()
    same = {name for name, one in saved.state_dict().items() if torch.equal(one, before[name])}
    assert not same if trainable == "full" else "transformer.wte.weight" in same
    test = batches.collate(
        examples.read(Path("out/tokens"), "test"), [0], devices.CPU.device
    ).tokens
    exported = runtime.logits(runtime.compiled(Path("out/model"), runtime.EXACT), test)
    assert forward.relative_error(exported, saved(test).logits[0].detach()) < 5e-3

    project.set({"model": "out/float_model", "compress.mode": "int4_asym"})
    with pytest.raises(SystemExit, match="is an output of this pipeline"):
        project.run("resolve")
    project.set({"model": str(shutil.copytree("out/float_model", tmp_path / "second"))})
    project.set({"finetune.objective": "distill"})
    project.run(*BEFORE)
    assert artifact.read(Path("out/compressed/openvino")).tensors


@pytest.mark.parametrize("absorb", ["quantizer", "reround"])
def test_full_weights_improve_the_int4_export(project, absorb):
    project.set({"finetune.trainable": "full", "finetune.objective": "sft", "data.samples": 64})
    project.set({"finetune.absorb": absorb})
    project.run(*STAGES)
    metrics = json.loads(project.read("metrics/eval.json"))
    assert metrics["loss"] < 0.99 * metrics["original"]["loss"]
    assert (metrics["loss"] < metrics["initial"]["loss"]) == (absorb == "quantizer")
    assert metrics["size_mb"] == pytest.approx(metrics["initial"]["size_mb"], rel=0.05)
    assert Path("out/float_model/config.json").exists() == (absorb == "reround")
