"""Tuning fits itself to the device's memory, and its result is the same whatever it chose."""

import math
from pathlib import Path

import emulated_gpu
import psutil
import pytest
import tiny
import torch
from runs import BEFORE, column
from safetensors.torch import load_file
from students import assert_same

from stages.core.model import devices, heads
from stages.core.quant import artifact, grid
from stages.core.quant.tensor import Scheme
from stages.core.train import loop

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 16}
EXPERTS |= {"norm_topk_prob": True}
TUNED = Path("out/tuned/gguf-codes")


def prepare(project, architecture="llama", depth=2, **values):
    shape = {"num_hidden_layers": depth} | (EXPERTS if architecture == "qwen3_moe" else {})
    project.set({"model": str(tiny.save(Path("m"), architecture, **shape))})
    project.set({"export.formats": [TUNED.name], "wwb.samples": 0, "data.seqlen": 16})
    project.set({"data.samples": 8, "finetune.batch_size": 4, "finetune.epochs": 1, "lr": 1e-4})
    project.set({"finetune.frozen_share": 1} | values)
    project.run(*BEFORE)


def tune(project, monkeypatch, cap=2**36, dtype=torch.float32):
    with emulated_gpu.as_the_runtime(monkeypatch, dtype, cap) as gpu:
        project.run("finetune")
    return curves(), gpu.costs.copy()


def curves():
    names = [("loss", "loss"), ("loss", "grad_norm"), ("validation", "loss")]
    return [value for curve, name in names for value in column(curve, name, TUNED.name)]


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_codes_that_do_not_fit_are_tuned_from_the_host(project, monkeypatch, capsys, architecture):
    objective = "distill" if architecture == "llama" else "sft"
    values = {"compress.keep_8bit": ["*.v_proj"], "finetune.objective": objective}
    prepare(project, architecture, depth=6, **values)
    # Whether two steps gain is chance. With no state worse, the last is stored and compared.
    monkeypatch.setattr(loop, "merit", lambda _: math.nan)
    project.run("finetune")
    expected, state = curves(), load_file(TUNED / "weights.safetensors")
    capsys.readouterr()
    assert tune(project, monkeypatch, 1_100_000)[0] == pytest.approx(expected, rel=1e-3)
    said = capsys.readouterr().out
    assert "of 6 blocks stay in memory" in said and "weights from its codes" in said
    stored = load_file(TUNED / "weights.safetensors")
    assert state and artifact.read(TUNED).tensors
    assert_same(*({k: t.float() for k, t in s.items()} for s in (stored, state)), tolerance=2e-3)


def test_a_step_that_runs_out_of_memory_is_taken_again(project, monkeypatch, steps, capsys):
    def leave_little():
        taken.append(torch.empty(torch.cuda.mem_get_info()[0] - left, dtype=torch.uint8).to("cuda"))

    prepare(project)
    project.run("finetune")
    expected, taken, left = curves(), [], 550_000
    steps.taken, steps.before = 0, {2: leave_little}
    assert tune(project, monkeypatch, 2**25)[0] == pytest.approx(expected, rel=1e-3)
    said = capsys.readouterr().out
    assert "training in microbatches of 4, without gradient checkpointing" in said
    assert "out of memory, so going on in microbatches of 1, with gradient checkpointing" in said


def test_the_launches_of_a_step_do_not_grow_with_the_experts(project, monkeypatch):
    launches = []
    for count in (4, 8):
        monkeypatch.setitem(EXPERTS, "num_experts", count)
        prepare(project, "qwen3_moe", depth=1)
        launches.append(tune(project, monkeypatch, dtype=torch.bfloat16)[1]["launches"])
    assert launches[1] < 1.05 * launches[0]


@pytest.mark.parametrize(
    "scheme", [Scheme(4, 32, False), Scheme(3, 32, True), Scheme(8, 64, False)]
)
def test_a_weight_made_in_16_bits_is_the_fp32_one_rounded(monkeypatch, scheme):
    codes = grid.round_to_nearest(torch.randn(8, 64), scheme)
    with emulated_gpu.emulated(monkeypatch):
        made = codes.map(lambda part: part.to("cuda")).dequantized_as(torch.bfloat16).cpu()
    assert torch.equal(made, codes.dequantize().bfloat16())


def test_a_head_in_16_bits_gives_fp32_logits_without_being_widened(monkeypatch):
    weight, hidden = torch.randn(4096, 64).bfloat16(), torch.randn(3, 64).bfloat16()
    slope = torch.randn(3, 4096)
    with emulated_gpu.emulated(monkeypatch, cap=weight.nbytes * 3 // 2):
        logits = heads.Head(weight.to("cuda"))(hidden.requires_grad_().to("cuda"))
        logits.backward(slope.to("cuda"))
    torch.testing.assert_close(logits, hidden.float() @ weight.float().T)
    assert_same({"": hidden.grad.float()}, {"": slope @ weight.float()}, tolerance=1e-2)


def test_the_gaps_that_a_step_leaves_in_the_heap_are_handed_back():
    devices.keep_freed_memory()
    blocks = [torch.ones(2**23) for _ in range(16)]
    del blocks[::2]
    before = psutil.Process().memory_info().rss
    devices.release_gaps()
    assert before - psutil.Process().memory_info().rss > 0.9 * 8 * blocks[0].nbytes
