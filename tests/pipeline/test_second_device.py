"""Each stage's device code, on an emulated GPU."""

import json
from pathlib import Path

import emulated_gpu
import pytest
import tiny
import torch
from runs import BEFORE, STAGES

from stages.core.quant.gptq import hessian

pytestmark = pytest.mark.usefixtures("few_kinds")


def run(project, monkeypatch, stages, dtype=torch.bfloat16):
    """Returns the stages that computed on the GPU. Tracing cannot be done under the emulation."""
    busy = set()
    for stage in stages:
        if stage.rpartition(".")[2].startswith(("prepare", "preflight", "resolve")):
            project.run(stage)
            continue
        with emulated_gpu.as_the_runtime(monkeypatch, dtype) as gpu:
            project.run(stage)
        busy |= {stage} if gpu.costs["launches"] else set()
    return busy


def test_the_emulation_refuses_what_a_gpu_would(monkeypatch):
    with emulated_gpu.emulated(monkeypatch):
        weight = torch.nn.Linear(2, 2).to("cuda").weight
        assert weight.T.is_cuda and (weight[torch.arange(1)] * torch.tensor(2.0)).is_cuda
        weight.cpu().sum().backward()
        assert weight.grad.is_cuda
        with pytest.raises(RuntimeError, match="two devices"):
            weight @ torch.ones(2)
        with pytest.raises(TypeError, match="numpy"):
            weight.detach().numpy()


def test_a_tensor_on_the_wrong_device_fails_its_stage(project, monkeypatch):
    real = hessian.SecondMoment.__init__
    monkeypatch.setattr(hessian.SecondMoment, "__init__", lambda s, n, _: real(s, n, "cpu"))
    project.set({"compress.init": "gptq"})
    with pytest.raises(SystemExit, match="two devices"):
        run(project, monkeypatch, BEFORE)


ALWAYS = {"references", "compress", "finetune"}
RECIPES = {
    "default": (
        {
            "data.source": "self",
            "data.seqlen": 80,
            "data.prose_share": 0.25,
            "compress.init": "gptq",
        }
        | {"finetune.select_by": "similarity", "finetune.frozen_share": 0.5},
        {"tokenize", "teacher"},
    ),
    "reround": (
        {"finetune.objective": "sft", "rotate.method": "learned", "rotate.steps": 2, "lr": 1e-2}
        | {"finetune.gradient_checkpointing": True, "finetune.frozen_share": 0.5},
        {"rotate", "tune_float", "export_float"},
    ),
    "awq": ({"compress.init": "awq", "rotate.method": "hadamard"}, {"teacher", "rotate"}),
    "full": (
        {"teacher.model": "t", "finetune.trainable": "full", "finetune.absorb": "quantizer"},
        {"teacher"},
    ),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_stage_keeps_its_tensors_on_the_right_device(project, monkeypatch, recipe):
    values, more = RECIPES[recipe]
    tiny.save(Path("t"), num_hidden_layers=1)
    project.set({"data.samples": 16, "finetune.epochs": 1} | values)
    assert run(project, monkeypatch, STAGES) >= ALWAYS | more
    assert 0 < json.loads(project.read("metrics/eval.json"))["kl"] < 2


def test_the_embedding_stages_too(embedding, monkeypatch):
    embedding.set({"lora.base": "float", "data.samples": 16, "finetune.epochs": 1})
    names = ["resolve", "cases", "tokenize", "evaluate_initial", "finetune", "evaluate_adapter"]
    stages = [f"embed.{name}" for name in names]
    assert run(embedding, monkeypatch, stages) == set(stages[3:])
