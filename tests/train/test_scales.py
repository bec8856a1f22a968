"""Tuning with the codes frozen."""

from dataclasses import replace

import pytest
import tiny
import torch
from students import CPU, assert_same, student_and_task

from benchmarks import in_memory
from stages.core.data import batches
from stages.core.formats.gguf.grids import GRIDS
from stages.core.model import devices, forward, streaming
from stages.core.model.ranks import ALONE
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.grid import round_to_nearest
from stages.core.quant.settings import Compress
from stages.core.train import loop, objectives, optimizers
from stages.core.train.settings import Finetune
from stages.core.train.student import Student
from stages.core.train.trainable import scales

DATA = tiny.random_examples([40, 33, 48, 21] * 3)
BATCH = batches.collate(DATA, range(len(DATA)), CPU)
NAME = "model.layers.1.mlp.down_proj.weight"


def frozen(mode="int4_asym", where=devices.CPU):
    settings = Compress(init="rtn", mode=mode, group_size=32)
    return student_and_task("qwen2", DATA, settings, where, frozen=True)


def test_the_gradients_are_those_of_autograd():
    tuned, task = frozen()
    loop.accumulate(tuned, task, range(len(DATA)), 5)

    logs = {
        name: torch.zeros_like(log, requires_grad=True) for name, log in tuned.tuned._logs.items()
    }
    plain = tiny.model("qwen2")
    for name, weight in tuned.model.named_parameters():
        value = weight.detach()
        if name in logs:
            groups = value.view(*logs[name].shape, -1)
            value = (groups * logs[name].exp()[..., None]).view_as(value)
        owner, _, key = name.rpartition(".")
        plain.get_submodule(owner)._parameters[key] = value
    loss, count = task.objective(plain, BATCH)
    (loss / count).backward()

    assert {"model.norm.weight", "model.layers.0.self_attn.q_proj.bias", NAME} <= logs.keys()
    for name, log in logs.items():
        assert (tuned.tuned._logs[name].grad - log.grad).norm() <= 1e-3 * log.grad.norm(), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", ["int4_asym", "int4_sym"])
def test_the_loss_falls_and_the_stored_codes_stay(mode, dtype):
    tuned, task = frozen(mode, devices.Placement(CPU, dtype))
    start = in_memory.compress(
        tiny.model("qwen2"), DATA, Compress(init="rtn", mode=mode, group_size=32)
    )
    settings = Finetune(scale_lr=1e-2, microbatch_size=12)
    optimizer = optimizers.make_optimizer(tuned, settings, lr=5e-3)
    steps = [loop.take_step(tuned, optimizer, task, range(12), settings) for _ in range(10)]
    assert steps[-1]["loss"] < 0.9 * steps[0]["loss"]

    end = start | scales.with_codes(tuned.state(), start)
    before, after = start.tensors[NAME], end.tensors[NAME]
    assert torch.equal(before.packed, after.packed) and torch.equal(
        before.grid().low, after.grid().low
    )
    assert after.scales.dtype == torch.float16
    assert not torch.allclose(before.scales, after.scales, rtol=1e-2)
    with torch.no_grad():
        packed = streaming.stream(tiny.model("qwen2"), end.replacements())(BATCH.tokens).logits
        error = forward.relative_error(packed, tuned.model(BATCH.tokens).logits)
    assert error < (5e-3 if dtype == torch.float32 else 5e-2)


def test_weights_made_on_the_fly_give_the_same_gradients_and_are_not_kept():
    def gradients(on_the_fly):
        settings = Compress(init="gptq", group_size=32)
        tuned, task = student_and_task("qwen2", DATA, settings, on_the_fly=on_the_fly, frozen=True)
        tuned.enable_gradient_checkpointing()
        loop.accumulate(tuned, task, range(len(DATA)), 5)
        assert bool(tuned.model.get_parameter(NAME).numel()) != on_the_fly
        return {name: log.grad for name, log in tuned.tuned._logs.items()}

    assert_same(gradients(on_the_fly=True), gradients(on_the_fly=False))


def test_in_bf16_validation_sees_what_the_export_gets_of_the_vectors():
    data, settings = tiny.random_examples([24] * 2), Compress(init="rtn", group_size=32)
    start = in_memory.compress(tiny.model("qwen2"), data, settings)
    model = tiny.model("qwen2")
    torch.nn.init.normal_(model.get_parameter(bias := "model.layers.0.self_attn.q_proj.bias"))
    student = in_memory.frozen(model, start, devices.Placement(torch.device("cpu"), torch.bfloat16))
    tokens = torch.arange(24)[None]
    before = model(tokens).logits
    with torch.no_grad():
        for log in student.parameter_groups(1, 1)[0]["params"]:
            log += 0.001  # a quarter of bf16's smallest step near 1
    student.refresh()
    after, state = model(tokens).logits, student.state().weights
    assert after.dtype == torch.bfloat16 and not torch.equal(before, after)
    assert state["model.norm.weight"] == pytest.approx(1.001, abs=1e-5)
    for name in ("model.norm.weight", bias):
        assert torch.equal(state[name], model.get_parameter(name).float())


@pytest.mark.parametrize("mode", ["int4_asym", "int4_sym"])
def test_frozen_codes_start_as_exactly_the_stored_weights(mode):
    start = in_memory.compress(tiny.model(), DATA, Compress(init="rtn", mode=mode, group_size=32))
    model = in_memory.frozen(tiny.model(), start).model
    for name, tensor in start.tensors.items():
        assert torch.equal(model.get_parameter(name), tensor.dequantize()), name


@pytest.mark.parametrize(
    ("kind", "vector_dtype"),
    [("IQ2_XS", torch.float32), ("Q4_K", torch.bfloat16), ("Q8_0", torch.float32)],
)
def test_on_any_grid_the_model_that_learns_is_the_one_that_is_stored(kind, vector_dtype):
    model = tiny.model(hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    start = QuantizedModel(
        {
            name: round_to_nearest(weight.data, GRIDS[kind])
            for name, weight in model.named_parameters()
            if "proj" in name
        }
    )
    learning = scales.FrozenCodes(model, start, CPU, ALONE, vector_dtype=vector_dtype)
    student, settings = Student(model, start, learning), Finetune(scale_lr=1e-2)
    task = objectives.TokenObjective(replace(DATA, predicting=True), objectives.CrossEntropy(None))
    optimizer = optimizers.make_optimizer(student, settings, lr=1e-2)
    steps = [loop.take_step(student, optimizer, task, range(2), settings) for _ in range(3)]
    assert steps[-1]["loss"] < steps[0]["loss"]

    end = scales.with_codes(student.state(), start)
    assert end.tensors.keys() == start.tensors.keys()
    for name, weight in end.tensors.items():
        assert weight.packed.equal(start.tensors[name].packed)
        assert weight.scales.dtype == torch.float16
        assert not weight.scales.equal(start.tensors[name].scales)
        assert model.get_parameter(name).equal(weight.dequantize())
    for name, vector in end.weights.items():
        assert model.get_parameter(name).equal(vector.to(vector_dtype).float())
