"""Every supported architecture goes through every stage."""

import json
import math

import families
import openvino_genai
import pytest
import tiny
from runs import STAGES

pytestmark = pytest.mark.usefixtures("few_kinds")
CONTRACT = {"similarity", "similarity_ci95", "kl", "perplexity", "top1", "size_mb"}
# Between them they cover both modes, every start, both sources and both phases of tuning.
GPTQ = {"compress.init": "gptq", "compress.calibration_samples": 32, "lr": 3e-4}
VARIATIONS = {
    "llama": GPTQ | {"data.source": "self", "data.seqlen": 96, "data.prose_share": 0.25},
    "qwen2": GPTQ | {"compress.mode": "int4_sym"},
    "qwen3": {"finetune.gradient_checkpointing": True, "finetune.frozen_share": 0.5},
    "mistral": GPTQ | {"compress.group_size": -1, "evaluate.kv_cache_precision": "u8"},
    "phi3": {"compress.init": "awq", "compress.mode": "int4_sym", "finetune.frozen_share": 0.5},
    "gemma2": {"evaluate.dynamic_quantization_group_size": 32},
    "gpt2": {"compress.init": "awq"},
}
LOSSY = ("mistral", "gemma2")  # OpenVINO rounds their cache or their activations.


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_tuning_improves_the_export(project, tmp_path, architecture):
    model = tiny.save(tmp_path / architecture, families.or_skip(architecture))
    project.set({"model": str(model), "data.samples": 96, "data.test_samples": 16})
    project.set(VARIATIONS[architecture])
    project.run(*STAGES)

    metrics = json.loads(project.read("metrics/eval.json"))
    assert metrics.keys() >= CONTRACT and metrics["initial"].keys() >= CONTRACT
    assert 0 < metrics["kl"] < metrics["initial"]["kl"]
    assert metrics["runtime_kl"] < (2e-3 if architecture in LOSSY else 1e-6)
    assert metrics["size_mb"] < metrics["original"]["size_mb"] / 2
    assert metrics["perplexity"] == pytest.approx(metrics["original"]["perplexity"], rel=0.2)
    pipeline = openvino_genai.LLMPipeline("out/model", "CPU")
    result = pipeline.generate(["Why is the sky blue?"], max_new_tokens=4, ignore_eos=True)
    assert result.perf_metrics.get_num_generated_tokens() == 4


def test_chat_tuning_lowers_the_exports_held_out_loss(project):
    tiny.write_jsonl("chats.jsonl", [{"messages": one} for one in tiny.conversations(80)])
    project.set({"data.source": "chats.jsonl", "data.samples": 64, "data.seqlen": 128})
    project.set({"finetune.objective": "sft", "compress.init": "gptq"})
    project.run(*STAGES)
    metrics = json.loads(project.read("metrics/eval.json"))
    assert metrics["loss"] < metrics["original"]["loss"]
    assert math.exp(metrics["loss"]) == pytest.approx(metrics["perplexity"], rel=1e-4)
    assert project.read("metrics/validation.csv").startswith(b"step,loss,perplexity,rounded,epoch")
    assert [file.name for file in (project.folder / "out/teacher").iterdir()] == ["manifest.json"]


@pytest.mark.gpu
@pytest.mark.parametrize("init", ["gptq", "awq"])
def test_a_run_in_bf16_on_a_gpu(project, init):
    project.set({"runtime.device": "cuda", "data.samples": 96} | VARIATIONS["llama"])
    project.set({"compress.init": init})
    project.run(*STAGES)
    metrics = json.loads(project.read("metrics/eval.json"))
    assert 0 < metrics["kl"] < metrics["initial"]["kl"]
