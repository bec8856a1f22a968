"""`sensitivity` and GPTQ within a GPU's memory and the disk, and experts multiplied together."""

import copy
import os
import shutil
from functools import partial
from types import SimpleNamespace

import emulated_gpu
import families
import pytest
import tiny
import torch

from benchmarks import in_memory
from stages.core.base import disk
from stages.core.data import batches
from stages.core.errors import UserError
from stages.core.model import devices, forward, loading, spilling, streaming, structure
from stages.core.quant import artifact, footprint
from stages.core.quant.settings import Compress

CPU, GPU = torch.device("cpu"), emulated_gpu.GPU
HELD_OUT = batches.collate(tiny.random_examples([32] * 16, seed=1), range(16), CPU).tokens
NARROW = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16}
EXPERTS = {"num_experts": 16, "moe_intermediate_size": 32}


def deep(depth):
    return loading.with_linear_layers(tiny.model("llama", **NARROW, num_hidden_layers=depth))


def measured(folder, model, data):
    in_memory.measure(folder, model, data, CPU)
    return {file.name: file.read_bytes() for file in folder.glob("*.safetensors")}


@pytest.mark.parametrize("bf16", [False, True])
def test_the_sensitivities_do_not_depend_on_what_memory_holds(tmp_path, monkeypatch, bf16):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": bf16})
    data, results = tiny.random_examples([48] * 24 + [7]), []
    monkeypatch.setattr(devices, "host_memory", lambda: (2**40, available))
    for spare in (2**39, 2**23, 0):
        available = 2**39 + spare
        results.append(measured(tmp_path / str(spare), deep(7), data))
    assert len(results[0]) == 8 and results[0] == results[1] == results[2]


def test_working_files_grow_with_the_root_of_the_depth_and_are_counted(tmp_path, monkeypatch):
    def flush(path):
        peaks.append(disk.used(tmp_path))

    peaks, data = [], tiny.random_examples([64] * 64)
    monkeypatch.setattr(spilling, "SAVE_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", flush)
    measured(tmp_path, deep(25), data)
    stream, results = 2 * 64 * 64 * 32, footprint.sensitivity_bytes(deep(25), 64 * 64)
    assert max(peaks) <= footprint.sensitivity_disk_bytes(deep(25), 64 * 64) <= results + 7 * stream


def test_the_check_of_the_disk_counts_what_memory_cannot_hold(tmp_path, monkeypatch):
    data = tiny.random_examples([64] * 64)
    free = footprint.sensitivity_disk_bytes(deep(4), 64 * 64) + 1000
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    monkeypatch.setattr(devices, "host_memory", lambda: (2**40, 0))
    with pytest.raises(UserError, match="calibration_samples"):
        measured(tmp_path, deep(4), data)


def rounded_on_gpu(monkeypatch, checkpoint, work, data, cap=2**36):
    """Returns the error of the logits, the codes, and the GPU's costs."""
    work.mkdir()
    load, settings = partial(loading.load_mapped, checkpoint), Compress(group_size=32)
    with emulated_gpu.emulated(monkeypatch, cap=cap) as gpu:
        folder = in_memory.compress_in(work, load, data, settings, GPU)
    result = artifact.read(folder)
    exact, rounded = (
        streaming.stream(load(), weights)(HELD_OUT, use_cache=False).logits
        for weights in ({}, result.replacements())
    )
    return forward.relative_error(rounded, exact), result.parts(), gpu.costs.copy()


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_gpu_that_is_too_small_for_a_batch_gives_the_same_result(tmp_path, monkeypatch, family):
    make = tiny.model if family == "llama" else partial(families.model, **EXPERTS)
    make(family, **NARROW, num_hidden_layers=2).save_pretrained(tmp_path / "model")
    data = tiny.random_examples([32] * 45 + [20, 9])
    run = partial(rounded_on_gpu, monkeypatch, tmp_path / "model")
    expected, _, costs = run(tmp_path / "free", data)
    assert run(tmp_path / "capped", data, costs["peak"] // 3)[0] == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(("family", "depth"), [("llama", 100), ("qwen3_moe", 60)])
def test_weights_three_times_the_gpus_memory(tmp_path, monkeypatch, family, depth):
    make = tiny.model if family == "llama" else partial(families.model, **EXPERTS)
    model = make(family, **NARROW, num_hidden_layers=depth)
    model.save_pretrained(tmp_path / "model")
    data, cap = tiny.random_examples([16] * 4), 2 * model.num_parameters() // 3
    run = partial(rounded_on_gpu, monkeypatch, tmp_path / "model")
    expected, capped = run(tmp_path / "free", data), run(tmp_path / "capped", data, cap)
    assert capped[0] == pytest.approx(expected[0], rel=0.1)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_together_equal_each_alone_with_their_gradients(tmp_path, monkeypatch, family):
    model = loading.load_mapped(families.save(tmp_path, family)).float()
    alone = next(iter(structure.expert_stacks(model).values())).requires_grad_()
    given, shares = torch.randn(40, 128), torch.rand(40, 2)
    chosen = torch.rand(40, 3).argsort()[:, :2]  # The last expert gets no token.

    def results(stack, device):
        rows = given.to(device).detach().requires_grad_()
        output = stack(rows, chosen.to(device), shares.to(device))
        gradients = torch.autograd.grad(output.square().sum(), [rows, *stack.parameters()])
        return [tensor.cpu() for tensor in (output, *gradients)]

    expected = results(alone, CPU)
    with emulated_gpu.emulated(monkeypatch) as gpu:
        together = copy.deepcopy(alone).to(GPU)
        grouped = results(together, GPU)
        arguments = [tensor.to(GPU) for tensor in (given, chosen, shares)]
        with torch.no_grad():
            gpu.costs.clear()
            together(*arguments)
    for tensor, twin in zip(grouped, expected, strict=True):
        assert (tensor - twin).norm() <= 1e-5 * twin.norm()
    assert gpu.costs["waits"] == 0 and gpu.costs["launches"] < 35
