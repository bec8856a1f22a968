"""The calculated sizes against measured ones, and what is said of them."""

import json
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import tiny
import torch
import transformers
from runs import BEFORE

from benchmarks import in_memory, sharding
from quantmill import cli
from stages.core import params
from stages.core.formats.openvino import ir
from stages.core.model import devices
from stages.core.pipeline import capacity, disk, estimate, model_sizes, pins, tuning_memory
from stages.core.pipeline.settings import Params
from stages.core.train import loop, optimizers
from stages.core.train.objectives import CrossEntropy, TokenObjective

WIDE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3}
LLAMA_8B = transformers.LlamaConfig(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_key_value_heads=8,
    dtype=torch.bfloat16,
)
GPU = devices.Placement(torch.device("cuda"), torch.bfloat16)


@pytest.mark.parametrize(
    ("init", "trainable", "frozen", "checkpointing"),
    [
        ("gptq", "adapters", False, True),
        ("gptq", "adapters", True, True),
        ("gptq", "adapters", True, False),
        ("rtn", "adapters", False, True),
        ("rtn", "adapters", False, False),
    ],
)
def test_a_training_steps_tensors_are_as_calculated(init, trainable, frozen, checkpointing):
    p = Params(
        compress={"init": init, "lora_rank": 16},
        finetune={"trainable": trainable, "gradient_checkpointing": checkpointing},
    )
    data, where = tiny.random_examples([8] * 2), devices.Placement(devices.CPU.device, GPU.dtype)
    before, model = sharding.live_bytes(where.device), tiny.model(**WIDE).bfloat16()
    model.config.dtype = torch.bfloat16
    sizes = model_sizes.of(model.config, p.compress)
    start = in_memory.compress(tiny.model(**WIDE), data, p.compress)
    before += sum(part.nbytes for part in start.parts().values())  # They are maps of its files.
    if frozen:
        student = in_memory.frozen(model, start, where, checkpointing)
    else:
        student = in_memory.through_quantizers(
            model, start, p.compress, where, on_the_fly=checkpointing
        )
    task, optimizer = (
        TokenObjective(data, CrossEntropy(None)),
        optimizers.make_optimizer(student, p.finetune, 1e-4),
    )
    loop.take_step(student, optimizer, task, range(2), p.finetune)

    next(task.losses(model, range(2), 2, student.ranks)).backward()
    with_weights = sharding.live_bytes(where.device)
    student.backpropagate()
    measured = max(with_weights, sharding.live_bytes(where.device)) - before
    parts = tuning_memory.lasting(sizes, p, "frozen" if frozen else "quantizer", 2)
    calculated = sum(parts.values()) - sizes.code_bytes * (init == "gptq" and not frozen)
    # Without checkpointing, the weights' gradients are freed as the tuned tensors get theirs.
    assert measured == pytest.approx(calculated, rel=0.03 if checkpointing else 0.12)


def test_a_blocks_activations_are_as_calculated():
    model, saved = tiny.model(**WIDE).bfloat16().requires_grad_(True), {}
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = model.model(torch.arange(128).view(2, 64), use_cache=False)
    measured = sum(size for place, size in saved.items() if place not in weights)
    sizes = model_sizes.of(model.config, Params().compress)
    assert output and measured == pytest.approx(2 * 128 * sizes.blocks * sizes.activations, rel=0.2)


@pytest.mark.parametrize("init", ["gptq", "rtn"])
def test_eight_billion_weights_with_adapters_fit_one_gpu_of_40_gb(init):
    p = params.load(tiny.ROOT / "presets/gpu.yaml")
    rank = 256 if init == "gptq" else 64
    p = p.model_copy(
        update={
            "compress": p.compress.model_copy(update={"init": init, "lora_rank": rank}),
            "finetune": p.finetune.model_copy(update={"gradient_checkpointing": True}),
        }
    )
    found = estimate.of(LLAMA_8B, LLAMA_8B, p, GPU)
    assert 20e9 < max(one.gpu for one in found.stages.values()) < 40e9


@pytest.mark.parametrize("mode", ["int4_asym", "int4_sym"])
def test_the_export_is_as_large_as_estimated_and_the_artifacts_hardly_larger(
    project, tmp_path, capfd, mode
):
    model = tiny.save(tmp_path / "wide", **WIDE)
    project.set({"model": str(model), "compress.mode": mode, "compress.init": "gptq"})
    capacity.main(["--json"])
    estimated = json.loads(capfd.readouterr().out)["export"]
    project.run(*BEFORE, "finetune", "export_tuned")
    size = ir.size_bytes(Path("out/tuned_model"))
    assert estimated == pytest.approx(size, rel=0.01)
    for folder in ("out/compressed", "out/tuned"):
        assert 0.8 * size < sum(f.stat().st_size for f in Path(folder).iterdir()) < 1.15 * size


def test_the_command_needs_only_a_config(project, capfd):
    LLAMA_8B.save_pretrained("big")
    project.set({"model": "big"})
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main(["estimate", "--gpus", "1"])
    said = capfd.readouterr().out
    assert "compress" in said and "GPU memory" in said and "the checkpoint's 16.1 GB" in said


def test_preflight_warns_before_it_fetches_weights(project, monkeypatch, capsys):
    def unwanted(_):
        raise KeyboardInterrupt

    LLAMA_8B.save_pretrained("big")
    project.set({"model": "big"})
    project.run("resolve")
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(total=16e9, available=8e9)
    )
    monkeypatch.setattr(disk, "free", lambda _: 20e9)
    monkeypatch.setattr(pins, "fetch", unwanted)
    with pytest.raises(SystemExit):
        project.run("preflight")
    said = capsys.readouterr().out
    assert "finetune needs about" in said and "finetune.gradient_checkpointing" in said
    assert "of disk, and 20.0 GB is free" in said and "layers needs" not in said
