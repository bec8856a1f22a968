"""Whole runs on an emulated GPU that holds a third of the model's 16-bit weights."""

import json
from pathlib import Path

import emulated_gpu
import pytest
import tiny
import torch
from runs import STAGES, column

pytestmark = pytest.mark.usefixtures("few_kinds")
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "head_dim": 16, "norm_topk_prob": True}
_NARROW = {"hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 32}
_NARROW |= {"num_key_value_heads": 1}  # or the KV cache of so deep a model would fill the GPU
_WIDE = {"hidden_size": 128, "intermediate_size": 384, "moe_intermediate_size": 64}  # for LoRA
SMALL = {
    "data.samples": 4,
    "data.seqlen": 16,
    "data.validation_samples": 2,
    "data.test_samples": 2,
    "compress.calibration_samples": 2,
    "finetune.batch_size": 2,
    "finetune.epochs": 1,
    "wwb.prompts": "ask.txt",
    "wwb.samples": 1,
    "wwb.max_new_tokens": 2,
    "lr": 4e-4,
}
DEFAULT = {"compress.init": "gptq", "finetune.skip_calibrated": True}
SFT = {"finetune.objective": "sft", "compress.lora_rank": 1}
ON_THE_HOST = {"resolve", "merge", "preflight", "prepare"}  # Tracing cannot be emulated.
# Float noise gives other tokens or other codes, so both runs share these.
SHARED = {"tokenize", "calibration", "sensitivity", "compress"}


def scores(project, monkeypatch, stages, dtype, cap):
    for stage in stages:
        if stage in ON_THE_HOST:
            project.run(stage)
            continue
        with emulated_gpu.as_the_runtime(monkeypatch, dtype, cap):
            project.run(stage)
    metrics, (entry,) = json.loads(project.read("metrics/eval.json")), project.formats()
    curves = [column(curve, "loss", entry) for curve in ("loss", "validation")]
    return [metrics["kl"], metrics["perplexity"], *curves[0], *curves[1]]


@pytest.mark.parametrize(
    ("architecture", "shape", "recipe", "entry"),
    [
        ("llama", _NARROW | {"num_hidden_layers": 64}, DEFAULT, "openvino"),
        ("qwen3_moe", _NARROW | _EXPERTS | {"num_hidden_layers": 40}, DEFAULT, "gguf-Q4_0"),
        ("llama", _WIDE | {"num_hidden_layers": 20}, SFT, "compressed-tensors"),
        ("qwen3_moe", _WIDE | _EXPERTS | {"num_hidden_layers": 16}, SFT, "gguf-codes"),
    ],
    ids=["dense", "experts", "dense sft", "experts sft"],
)
def test_the_scores_are_those_without_a_cap(
    project, monkeypatch, capsys, architecture, shape, recipe, entry
):
    model = tiny.model(architecture, **shape, initializer_range=0.03, max_position_embeddings=32)
    Path("ask.txt").write_text("Why?\n")
    model.bfloat16().save_pretrained("deep")
    tiny.tokenizer().save_pretrained("deep")
    project.set(SMALL | recipe | {"model": str(Path("deep")), "export.formats": [entry]})
    # After GPTQ, the KL of so small a model is hardly more than the noise of bf16.
    dtype = torch.bfloat16 if recipe is SFT else torch.float32
    capped = scores(project, monkeypatch, STAGES, dtype, cap=2 * model.num_parameters() // 3)
    assert "with gradient checkpointing" in capsys.readouterr().out
    again = [stage for stage in STAGES if stage not in ON_THE_HOST | SHARED]
    assert capped == pytest.approx(scores(project, monkeypatch, again, dtype, cap=2**36), rel=1e-2)
    assert "without gradient checkpointing" in capsys.readouterr().out
