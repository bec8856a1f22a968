"""Runs an export in OpenVINO."""

from pathlib import Path

import numpy as np
import openvino
import torch
from numpy.typing import NDArray
from optimum.intel import OVModelForCausalLM
from torch import Tensor

from stages.core.base import pins
from stages.core.export.settings import Evaluate

EXACT = Evaluate(kv_cache_precision="f32", dynamic_quantization_group_size=0)


def load(folder: Path, settings: Evaluate) -> OVModelForCausalLM:
    """Compiles the export for the CPU in fp32, so that scores do not depend on its bf16 support."""
    config = {
        "INFERENCE_PRECISION_HINT": "f32",
        "KV_CACHE_PRECISION": settings.kv_cache_precision,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(settings.dynamic_quantization_group_size),
        "CACHE_DIR": "",
    }
    return OVModelForCausalLM.from_pretrained(
        folder, ov_config=config, load_in_8bit=False, trust_remote_code=pins.may_run_code()
    )


def logits(model: OVModelForCausalLM, tokens: Tensor) -> Tensor:
    """Returns [length, vocabulary] for one sequence, [1, length]."""
    # A first call attends to exact keys and values. Only later ones read theirs from the cache.
    lossy = model.ov_config["KV_CACHE_PRECISION"] in ("u8", "u4") and tokens.shape[1] > 1
    past, done, found = None, 0, []
    for part in tokens.tensor_split([1] if lossy else [], dim=1):
        done += part.shape[1]
        mask = torch.ones_like(tokens[:, :done])
        output = model(input_ids=part, attention_mask=mask, past_key_values=past)
        past = output.past_key_values
        found.append(torch.as_tensor(output.logits[0]).float())
    return torch.cat(found)


def processor() -> str:
    """Returns the CPU's name."""
    return str(openvino.Core().get_property("CPU", "FULL_DEVICE_NAME")).strip()


def timed(
    folder: Path, prompt: NDArray[np.int64], new_tokens: int, runs: int
) -> list[tuple[float, float]]:
    """Returns for each run in GenAI the milliseconds to the first token, and per later one."""
    import openvino_genai

    pipeline = openvino_genai.LLMPipeline(folder, "CPU")
    settings = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
    found = []
    for run in range(runs):  # GenAI would recall a prompt that it has seen.
        tokens = openvino.Tensor(np.roll(prompt, run, axis=1))
        measured = pipeline.generate(tokens, settings).perf_metrics
        found.append((measured.get_ttft().mean, measured.get_tpot().mean))
    return found
