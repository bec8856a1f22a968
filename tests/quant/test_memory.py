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
from stages.core.data import batches
from stages.core.errors import UserError
from stages.core.model import blocks, devices, forward, loading, spilling, streaming, structure
from stages.core.pipeline import checks
from stages.core.quant import artifact, footprint, schemes, sensitivity
from stages.core.quant.gptq import fisher, folding, sequential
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
    monkeypatch.setattr(devices, "host_memory", lambda: (available, available))
    for available in (2**40, 2**23, 0):  # All blocks are measured at once, or some, or one.
        results.append(measured(tmp_path / str(available), deep(7), data))
    assert len(results[0]) == 8 and results[0] == results[1] == results[2]


def test_working_files_grow_with_the_root_of_the_depth_and_are_counted(tmp_path, monkeypatch):
    def flush(path):
        peaks.append(checks.used_disk(tmp_path))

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


def saved(folder, family, depth):
    make = tiny.model if family == "llama" else partial(families.model, **EXPERTS)
    model = make(family, **NARROW, num_hidden_layers=depth)
    model.save_pretrained(folder / "model")
    return model


@torch.no_grad()
def first_block(monkeypatch, folder, data, cap=2**36):
    """Measures all blocks on a GPU, and rounds the first, which takes as much as any other.

    Returns its statistics, its rounding's error, the peak of memory, and the batches' halvings.
    """
    (work := folder / str(cap)).mkdir()
    load = partial(loading.load_mapped, folder / "model")
    grids = schemes.assign(load(), Compress(group_size=16))
    with emulated_gpu.emulated(monkeypatch, cap=cap) as gpu:
        in_memory.measure(work, load(), data, GPU)
        model, spill = streaming.stream(load(), blocks_on=GPU), spilling.Spill(work, GPU)
        loaded = sensitivity.calibration(data, work, GPU)
        folds, stack = (
            folding.find(model, loaded[0], GPU),
            blocks.capture(model, loaded, spill.keep),
        )
        name, matrices, vectors = next(sequential.round_blocks(stack, work, grids, folds, spill))
    weights = artifact.QuantizedModel(matrices, vectors).replacements()
    exact, rounded = (
        streaming.stream(load(), changed)(HELD_OUT, output_hidden_states=True).hidden_states[1]
        for changed in ({}, weights)
    )
    error = forward.relative_error(rounded, exact)
    return fisher.stored(work, name), error, gpu.costs["peak"], spill.halvings


def assert_alike(capped, free):
    for key, statistic in free[0].items():
        assert (capped[0][key] - statistic).float().norm() <= 0.02 * statistic.float().norm(), key
    assert capped[1] == pytest.approx(free[1], rel=0.05)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_gpu_that_is_too_small_for_a_batch_gives_the_same_result(tmp_path, monkeypatch, family):
    saved(tmp_path, family, 2)
    data = tiny.random_examples([32] * 45 + [20, 9])
    free = first_block(monkeypatch, tmp_path, data)
    capped = first_block(monkeypatch, tmp_path, data, free[2] // 12)
    assert capped[3] > 0
    assert_alike(capped, free)


@pytest.mark.parametrize(("family", "depth"), [("llama", 72), ("qwen3_moe", 40)])
def test_weights_of_three_times_the_gpus_memory(tmp_path, monkeypatch, family, depth):
    cap = 2 * saved(tmp_path, family, depth).num_parameters() // 3
    data = tiny.random_examples([16] * 2)
    assert_alike(*(first_block(monkeypatch, tmp_path, data, limit) for limit in (cap, 2**36)))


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
