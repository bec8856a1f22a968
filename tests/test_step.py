"""The tuned training step against its slow twin, the stock NNCF loop with full logits."""

import pytest
import tiny
import torch
from nncf.torch.quantization import quantize_functions
from nncf.torch.quantization.reference import ReferenceQuantizedFunctions
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import stock
from stages.core import (
    batches,
    compression,
    distillation,
    heads,
    losses,
    models,
    optimizing,
    quantizers,
    trainer,
)
from stages.core.schema import Compress, Finetune
from stages.core.student import Student
from stages.core.targets import Targets
from stages.core.tasks import Task

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    """Run the stock loop as NNCF does on a machine with no compiler, which saves minutes."""
    monkeypatch.setattr(
        quantize_functions, "QuantizedFunctionsCPU", vars(ReferenceQuantizedFunctions)
    )
    with torch.compiler.set_stance("force_eager"):
        yield


def student_and_task(architecture, data, settings, where=models.CPU):
    """A student whose adapters are far from 0, so that every tensor has a gradient."""
    teacher = tiny.model(architecture)
    everything = batches.collate(data, range(len(data)), CPU)
    targets = Targets(models.hidden_states(teacher, everything).numpy(), data.scored_offsets())
    compressed, _ = compression.compress(tiny.model(architecture), data, settings, seed=0)
    for name, layout in compressed.layouts.items():
        if layout.trainable:
            compressed.quantizers[name].lora_B.data.normal_(std=0.02)
    student = Student(tiny.model(architecture), compressed, where)
    objective = distillation.Distillation(
        heads.of_model(student.model, everything), heads.of_model(teacher, everything), targets
    )
    return student, Task(data, objective)


def gradients(student):
    tensors = student.compressed.tensors()
    return {key: tensor.grad for key, tensor in tensors.items() if tensor.requires_grad}


def assert_same(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    for key, gradient in expected.items():
        assert (found[key] - gradient).norm() <= tolerance * gradient.norm(), key


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("architecture", "mode"),
    [("llama", "int4_asym"), ("qwen2", "int4_sym"), ("gemma2", "int4_asym"), ("gpt2", "int4_asym")],
)
def test_loss_and_gradients_equal_the_stock_loop(monkeypatch, architecture, mode, checkpointing):
    monkeypatch.setitem(losses._CHUNK_ELEMENTS, "cpu", 7 * tiny.VOCABULARY)
    settings = Compress(mode=mode, init="rtn", group_size=32, lora_rank=8)
    data = tiny.random_examples([24] * 5)
    student, task = student_and_task(architecture, data, settings)
    if checkpointing:
        student.enable_gradient_checkpointing()
    loss = trainer.accumulate(student, task, range(5), microbatch_size=2).item()

    hooked = tiny.model(architecture)
    pairs = [
        (batch.tokens, task.objective.targets.of(batch).view(*batch.tokens.shape, -1))
        for batch in batches.in_order(data, range(5), 2, CPU)
    ]
    theirs = stock.compress(hooked, pairs[0][0], settings, fp32_adapters=True)
    for name, quantizer in theirs.items():
        for key in quantizers.ADAPTERS:  # The ranges stay those that NNCF found.
            getattr(quantizer, key).data.copy_(getattr(student.compressed.quantizers[name], key))

    assert loss == pytest.approx(stock.accumulate(hooked, pairs), rel=1e-4)
    expected = {
        # NNCF's gradient for a symmetric scale is that of its size.
        f"{name}.{key}": tensor.grad * (tensor.sign() if key == "scale" else 1)
        for name, quantizer in theirs.items()
        for key, tensor in quantizers.tensors(quantizer).items()
    }
    assert all(gradient.any() for key, gradient in expected.items() if "input_low" not in key)
    assert_same(gradients(student), expected)
    assert all(weight.grad is None for weight in student.model.parameters())


@pytest.mark.parametrize("microbatch_size", [2, 3, 8])
def test_microbatch_size_and_padding_do_not_change_the_gradient(microbatch_size):
    settings = Compress(init="rtn", group_size=32, lora_rank=8)
    data = tiny.random_examples([9, 30, 17, 5, 22], unscored=3)
    single, task = student_and_task("llama", data, settings)
    expected = trainer.accumulate(single, task, range(5), 1).item()
    batched, task = student_and_task("llama", data, settings)
    assert trainer.accumulate(batched, task, range(5), microbatch_size).item() == pytest.approx(
        expected, rel=1e-4
    )
    assert_same(gradients(batched), gradients(single))


@pytest.mark.parametrize("mode", ["int4_asym", "int4_sym"])
def test_ranges_alone_lower_the_loss(mode):
    """With NNCF's own gradients, negative symmetric scales climb and cancel the others' gain."""
    data = tiny.random_examples([48] * 16)
    student, task = student_and_task("qwen2", data, Compress(mode=mode, init="rtn", group_size=32))
    for name, tensor in student.compressed.tensors().items():
        if name.endswith("lora_B"):
            tensor.data.zero_()
    student.refresh()
    settings = Finetune(scale_lr=2e-3, microbatch_size=16)
    optimizer = optimizing.make_optimizer(student, settings, lr=0.0)
    steps = [trainer.take_step(student, optimizer, task, range(16), settings) for _ in range(25)]
    assert steps[-1]["loss"] < 0.93 * steps[0]["loss"]


def test_no_microbatch_waits_for_the_device():
    class NoWaiting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert op.overloadpacket.__name__ not in (
                "_local_scalar_dense",
                "nonzero",
                "is_nonzero",
            )
            return op(*args, **(kwargs or {}))

    data = tiny.random_examples([9, 30, 17, 5], unscored=3)
    student, task = student_and_task("llama", data, Compress(init="rtn", group_size=32))
    student.freeze_codes(student.state())
    with NoWaiting():
        loss = trainer.accumulate(student, task, range(4), 2)
    assert loss > 0


def test_checkpointing_keeps_fewer_activations():
    data = tiny.random_examples([64] * 2)
    student, _ = student_and_task("llama", data, Compress(init="rtn", group_size=32))

    def saved_elements():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            models.hidden_states(student.model, batches.collate(data, [0, 1], CPU))
        return sum(sizes)

    plain = saved_elements()
    student.enable_gradient_checkpointing()
    assert saved_elements() < plain / 4


def test_in_bf16_the_trained_tensors_stay_fp32_and_the_gradient_agrees():
    settings = Compress(init="rtn", group_size=32, lora_rank=8)
    data = tiny.random_examples([24] * 4)
    exact, task = student_and_task("llama", data, settings)
    trainer.accumulate(exact, task, range(4), 2)
    rough, task = student_and_task("llama", data, settings, models.Placement(CPU, torch.bfloat16))
    trainer.accumulate(rough, task, range(4), 2)

    assert rough.model.dtype == torch.bfloat16
    assert rough.model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert {gradient.dtype for gradient in gradients(rough).values()} == {torch.float32}
    assert_same(gradients(rough), gradients(exact), tolerance=0.25)


def test_the_loss_never_makes_more_logits_than_one_chunk():
    rows = []

    class Watched(heads.Head):
        def __call__(self, hidden):
            rows.append(len(hidden))
            return super().__call__(hidden)

    head = Watched(torch.randn(50, 8))
    hidden = torch.randn(23, 8, requires_grad=True)
    distillation.summed_kl(hidden, head, torch.randn(23, 8), head, chunk=5).backward()
    assert max(rows) == 5 and sum(rows) == 2 * 23
