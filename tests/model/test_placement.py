"""A placed model computes what the whole one does, whatever the device's memory."""

from collections import Counter
from functools import partial
from pathlib import Path

import families
import numpy as np
import pytest
import tiny
import torch
import transformers
from emulated_gpu import GPU, emulated

from stages.core.model import blocks, devices, generation, loading, original_model, streaming
from stages.core.model.devices import CPU, Placement
from stages.core.model.rows import Row
from stages.core.train import teacher_cache as cache

TOKENS = torch.arange(5, 21)[None]
EXACT, NARROW = Placement(GPU, torch.float32), Placement(GPU, torch.bfloat16)
DATA = tiny.random_examples([12, 30, 7, 19, 25, 30, 28, 22], unscored=4)


@pytest.fixture(scope="module", params=["dense", "experts"])
def deep(request, tmp_path_factory):
    """A checkpoint, and a third of its bytes."""
    if request.param == "dense":
        model = tiny.model(num_hidden_layers=32, initializer_range=0.03).bfloat16()
    else:
        model = families.model("qwen3_moe", num_hidden_layers=18).bfloat16()
    model.save_pretrained(folder := tmp_path_factory.mktemp("deep"))
    return folder, sum(weight.nbytes for weight in model.parameters()) // 3


def test_a_model_of_three_times_the_memory_generates_the_same(deep, monkeypatch):
    (folder, cap), tokenizer = deep, tiny.tokenizer()
    rows = [Row([5, 6, 7], 3), Row([9], 2, 1.0, 1)]
    expected = generation.generate(loading.load(folder), tokenizer, rows)
    with emulated(monkeypatch, cap=cap):
        model = original_model.load(folder, NARROW, generation={})
        assert model.dtype == torch.float32 and streaming.is_streamed(model)
        assert generation.generate(model, tokenizer, rows) == expected


@pytest.mark.parametrize("batch_size", ["auto", 8])
def test_and_gives_the_same_hidden_states(deep, monkeypatch, tmp_path, capsys, batch_size):
    folder, cap = deep
    cache.write(tmp_path / "whole", loading.load(folder), {"train": DATA}, dtype=torch.float32)
    with emulated(monkeypatch, cap=cap):
        model = loading.load_mapped(folder)
        streaming.place(model, {}, EXACT, cache.working_bytes(model, EXACT, [DATA]))
        cache.write(tmp_path / "capped", model, {"train": DATA}, batch_size, dtype=torch.float32)
    whole, capped = (cache.read(tmp_path / n, "train", DATA).hidden for n in ("whole", "capped"))
    np.testing.assert_allclose(capped, whole, atol=1e-4)
    if model.config.model_type == "llama":
        assert ("out of memory" in capsys.readouterr().out) == (batch_size == 8)


def test_the_blocks_that_fit_stay_and_only_the_others_cross(deep, monkeypatch):
    folder, cap = deep
    with emulated(monkeypatch, cap=cap) as gpu, torch.no_grad():
        model = streaming.place(loading.load_mapped(folder), {}, NARROW, cap // 10)
        matrices = [[w for w in b.parameters() if w.ndim > 1] for b in blocks.find(model).values()]
        block_bytes, before = sum(w.nbytes for w in matrices[0]), gpu.costs["uploaded"]
        assert cap // 10 + block_bytes <= devices.free_bytes(GPU) < cap // 7 + 3 * block_bytes
        model(TOKENS.to(GPU))
        streamed = sum(weight.nbytes for block in matrices for weight in block if weight.is_cpu)
        assert gpu.costs["uploaded"] - before == streamed + TOKENS.nbytes


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "granite_hybrid"])
def test_experts_are_multiplied_together(tmp_path, monkeypatch, family):
    key, costs = "num_experts" if family == "qwen3_moe" else "num_local_experts", []
    for count in (4, 8):
        folder = families.save(tmp_path / str(count), family, **{key: count})
        expected = loading.load(folder)(TOKENS).logits
        with emulated(monkeypatch) as gpu, torch.no_grad():
            model = streaming.place(loading.load_mapped(folder), {}, EXACT)
            gpu.costs.clear()
            logits = model(TOKENS.to(GPU)).logits.cpu()
            costs.append(gpu.costs["launches"])
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
    assert costs[0] == costs[1]


@pytest.mark.parametrize("host_is_short", [False, True])
def test_a_replacement_is_computed_once(tmp_path, monkeypatch, host_is_short):
    def halved(name):
        calls[name] += 1
        return whole.get_parameter(name).data.clone()

    whole, model, calls = tiny.model(), tiny.model(), Counter()
    for weight in whole.parameters():
        weight /= 2
    replacements = {name: partial(halved, name) for name, _ in model.named_parameters()}
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(devices, "host_memory", lambda: (2**40, 0 if host_is_short else 2**40))
    streaming.place(model, replacements, CPU, 2**50, scratch=tmp_path)
    for _ in range(2):
        torch.testing.assert_close(model(TOKENS).logits, whole(TOKENS).logits)
    assert streaming.is_streamed(model) and calls == Counter(replacements.keys())
    assert (str(tmp_path) in Path("/proc/self/maps").read_text()) == host_is_short


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_pass_through_streamed_blocks_that_are_not_held(deep, monkeypatch, checkpointing):
    def gradient(model, where):
        weight = model.get_parameter("model.layers.1.self_attn.k_proj.weight")
        weight.data = weight.data.float()
        weight.requires_grad_(True)
        streaming.place(model, {}, where, 2**30 if where == EXACT else 0)
        if checkpointing:
            model.train().gradient_checkpointing_enable({"use_reentrant": False})
        assert weight.device == where.device
        model(TOKENS[:, :4].to(where.device), use_cache=False).logits.square().mean().backward()
        return weight.grad.cpu()

    folder, cap = deep
    expected = gradient(loading.load_mapped(folder), CPU)
    with emulated(monkeypatch, cap=cap):
        torch.testing.assert_close(gradient(loading.load_mapped(folder), EXACT), expected)


def test_the_precision_of_compared_answers_follows_the_model_alone():
    large = transformers.LlamaConfig(num_hidden_layers=12)
    for where in (CPU, EXACT, NARROW):
        assert original_model.for_comparing(tiny.model().config, where).dtype == torch.float32
        assert original_model.for_comparing(large, where).dtype == torch.bfloat16
    assert original_model.for_sampling(NARROW) == NARROW


def test_a_model_does_not_fit_if_its_weights_fill_the_device(monkeypatch):
    model = tiny.model()
    size = sum(weight.nbytes for weight in model.parameters())
    with emulated(monkeypatch, cap=size):
        assert not streaming.fits(model, EXACT) and streaming.fits(model, NARROW)
