"""The tuned training step against its slow twin, the stock NNCF loop with full logits."""

import pytest
import tiny
import torch
from nncf.torch.function_hook.hook_storage import decode_hook_name
from nncf.torch.function_hook.wrapper import get_hook_storage
from students import CPU, assert_same, gradients, student_and_task
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import in_memory, stock
from stages.core.data import batches
from stages.core.model import devices, forward, heads, loading
from stages.core.model.ranks import Ranks
from stages.core.quant import fq_lora
from stages.core.quant.settings import Compress
from stages.core.train import chunked_loss, loop, objectives, optimizers
from stages.core.train.settings import Finetune


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize("checkpointing", [False, True, "on the fly"])
@pytest.mark.parametrize(
    ("architecture", "mode"),
    [("llama", "int4_asym"), ("qwen2", "int4_sym"), ("gemma2", "int4_asym"), ("gpt2", "int4_asym")],
)
def test_loss_and_gradients_equal_the_stock_loop(monkeypatch, architecture, mode, checkpointing):
    monkeypatch.setitem(chunked_loss.CHUNK_ELEMENTS, "cpu", 7 * tiny.VOCABULARY)
    settings = Compress(mode=mode, init="rtn", group_size=32, lora_rank=8)
    data = tiny.random_examples([24] * 5)
    student, task = student_and_task(
        architecture, data, settings, on_the_fly=checkpointing == "on the fly"
    )
    if checkpointing:
        student.enable_gradient_checkpointing()

    hooked = loading.with_linear_layers(tiny.model(architecture))
    pairs = [
        (batch.tokens, task.objective.targets.of(batch).view(*batch.tokens.shape, -1))
        for batch in batches.in_order(data, range(5), 2, CPU)
    ]
    theirs = stock.compress(hooked, pairs[0][0], settings, fp32_adapters=True)
    for name, quantizer in theirs.items():
        ours = fq_lora.tensors(student.tuned.quantizers[name])
        for key, tensor in fq_lora.tensors(quantizer).items():
            if key in ("scale", "input_range"):  # Ours are NNCF's, rounded to fp16.
                torch.testing.assert_close(ours[key], tensor, rtol=1e-3, atol=0)
            tensor.data.copy_(ours[key])

    for name, hook in get_hook_storage(hooked).named_hooks():
        if hook.num_bits == 8:  # NNCF's scales are not yet rounded to fp16.
            name = decode_hook_name(name)[1]
            student.model.get_parameter(name).data.copy_(hook(hooked.get_parameter(name)))
    loss = loop.accumulate(student, task, range(5), microbatch_size=2).item()
    assert loss == pytest.approx(stock.accumulate(hooked, pairs), rel=1e-4)
    expected = {
        # NNCF's gradient for a symmetric scale is that of its size.
        f"{name}.{key}": tensor.grad * (tensor.sign() if key == "scale" else 1)
        for name, quantizer in theirs.items()
        for key, tensor in fq_lora.tensors(quantizer).items()
    }
    assert all(gradient.any() for key, gradient in expected.items() if "input_low" not in key)
    assert_same(gradients(student), expected)
    assert all(weight.grad is None for weight in student.model.parameters())


@pytest.mark.parametrize("microbatch_size", [2, 3, 8])
def test_microbatch_size_and_padding_do_not_change_the_gradient(microbatch_size):
    settings = Compress(init="rtn", group_size=32, lora_rank=8)
    data = tiny.random_examples([9, 30, 17, 5, 22], unscored=3)
    single, task = student_and_task("llama", data, settings)
    expected = loop.accumulate(single, task, range(5), 1).item()
    batched, task = student_and_task("llama", data, settings)
    assert loop.accumulate(batched, task, range(5), microbatch_size).item() == pytest.approx(
        expected, rel=1e-4
    )
    assert_same(gradients(batched), gradients(single))


@pytest.mark.parametrize("mode", ["int4_asym", "int4_sym"])
def test_ranges_alone_lower_the_loss(mode):
    """With NNCF's own gradients, negative symmetric scales climb and cancel the others' gain."""
    data = tiny.random_examples([48] * 16)
    student, task = student_and_task("qwen2", data, Compress(mode=mode, init="rtn", group_size=32))
    for quantizer in student.tuned.quantizers.values():
        quantizer.lora_B.data.zero_()
    student.refresh()
    settings = Finetune(scale_lr=2e-3, microbatch_size=16)
    optimizer = optimizers.make_optimizer(student, settings, lr=0.0)
    steps = [loop.take_step(student, optimizer, task, range(16), settings) for _ in range(25)]
    assert steps[-1]["loss"] < 0.93 * steps[0]["loss"]


def test_a_microbatch_waits_for_the_device_only_where_transformers_does():
    class Waits(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.count += op.overloadpacket.__name__ in (
                "_local_scalar_dense",
                "nonzero",
                "is_nonzero",
            )
            return op(*args, **(kwargs or {}))

    data = tiny.random_examples([9, 30, 17, 5], unscored=3)
    student, task = student_and_task(
        "llama", data, Compress(init="rtn", group_size=32), frozen=True
    )
    with Waits() as plain:
        student.model(batches.collate(data, [0, 1], CPU).tokens, use_cache=False)
    with Waits() as ours:
        loss = loop.accumulate(student, task, range(4), 2)
    assert loss > 0 and ours.count == 2 * plain.count <= 2


def test_checkpointing_keeps_fewer_activations():
    data = tiny.random_examples([64] * 2)
    student, _ = student_and_task("llama", data, Compress(init="rtn", group_size=32))

    def saved_elements():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            forward.hidden_states(student.model, batches.collate(data, [0, 1], CPU))
        return sum(sizes)

    plain = saved_elements()
    student.enable_gradient_checkpointing()
    assert saved_elements() < plain / 4


def test_in_bf16_the_trained_tensors_stay_fp32_and_the_gradient_agrees():
    settings = Compress(init="rtn", group_size=32, lora_rank=8)
    data = tiny.random_examples([24] * 4)
    exact, task = student_and_task("llama", data, settings)
    loop.accumulate(exact, task, range(4), 2)
    rough, task = student_and_task("llama", data, settings, devices.Placement(CPU, torch.bfloat16))
    loop.accumulate(rough, task, range(4), 2)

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
    loss = objectives.kl_divergence(torch.randn(23, 8), head, temperature=1.0)
    chunked_loss.summed(hidden, head, loss, chunk=5).backward()
    assert max(rows) == 5 and sum(rows) == 2 * 23


def test_a_shard_may_have_fewer_rows_than_the_adapters_rank():
    settings = Compress(init="rtn", group_size=32, lora_rank=32)
    start = in_memory.compress(tiny.model(), tiny.random_examples([8]), settings)
    name, rows = "model.layers.0.self_attn.k_proj.weight", Ranks(1, 4, sharded=True).rows
    quantizer = dict(fq_lora.for_model(start, 32, 0, rows))[name]
    expected = rows(start.tensors[name].dequantize())
    assert quantizer.lora_B.shape == (8, 32)
    torch.testing.assert_close(fq_lora.quantize(quantizer, expected), expected)
