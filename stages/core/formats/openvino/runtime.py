"""Runs an export in OpenVINO, and times it in GenAI on this CPU, with the runtime's defaults."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import openvino
import torch
from numpy.typing import NDArray
from torch import Tensor

from stages.core.data.examples import Examples
from stages.core.evaluation.settings import Speed
from stages.core.formats.format import Export
from stages.core.formats.openvino import ir
from stages.core.formats.settings import Evaluate
from stages.core.pipeline import artifacts, pins
from stages.core.pipeline.settings import Params

Model = Any  # optimum's OVModelForCausalLM or OVModelForVisualCausalLM
EXACT = Evaluate(kv_cache_precision="f32", dynamic_quantization_group_size=0)


@dataclass(frozen=True)
class Running:
    """An export that OpenVINO has compiled."""

    model: Model

    def logit_chunks(self, tokens: Tensor, size: int) -> Iterator[Tensor]:
        """Yields the logits of [batch, length], for at most `size` positions at a time."""
        return _through_the_cache(self.model, tokens, size)


def load(export: Export, p: Params) -> Running:
    """Opens the export as `evaluate.*` says."""
    return Running(compiled(export.folder, p.evaluate))


def compiled(folder: Path, settings: Evaluate) -> Model:
    """Compiles the export for the CPU in fp32, so that scores do not depend on its bf16 support."""
    from optimum.intel import OVModelForCausalLM, OVModelForVisualCausalLM  # It takes seconds.

    kind = OVModelForVisualCausalLM if ir.is_multimodal(folder) else OVModelForCausalLM
    return kind.from_pretrained(
        folder,
        ov_config=_config(settings),
        load_in_8bit=False,
        trust_remote_code=pins.may_run_code(),
    )


def exact_properties() -> dict[str, str]:
    """Returns the properties under which OpenVINO adds no error of its own."""
    return _config(EXACT)


def _config(settings: Evaluate) -> dict[str, str]:
    return {
        "INFERENCE_PRECISION_HINT": "f32",
        "KV_CACHE_PRECISION": settings.kv_cache_precision,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(settings.dynamic_quantization_group_size),
        "CACHE_DIR": "",
    }


def exact_logits(folder: Path, tokens: Tensor) -> Tensor:
    """Returns [length, vocabulary] for one sequence, [1, length], from OpenVINO."""
    if ir.is_multimodal(folder):  # optimum knows each family's further inputs.
        return logits(compiled(folder, EXACT), tokens)
    graph = openvino.compile_model(folder / ir.XML, "CPU", exact_properties())
    ids = tokens.numpy()
    known = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": np.arange(ids.shape[1])[None],
        "token_type_ids": np.zeros_like(ids),
        "beam_idx": np.zeros(1, np.int32),
    }
    taken = {name for port in graph.inputs for name in port.get_names()}
    return torch.from_numpy(graph({n: v for n, v in known.items() if n in taken})["logits"][0])


def logits(model: Model, tokens: Tensor) -> Tensor:
    """Returns [length, vocabulary] for one sequence, [1, length]."""
    return torch.cat(list(_through_the_cache(model, tokens, tokens.shape[1])), 1)[0]


def _through_the_cache(model: Model, tokens: Tensor, size: int) -> Iterator[Tensor]:
    # A first call attends to exact keys and values. Only later ones read theirs from the cache.
    lossy = model.ov_config["KV_CACHE_PRECISION"] in ("u8", "u4")
    past: dict[str, Any] = {}
    done = 0
    for part in tokens.tensor_split(
        list(range(1 if lossy else size, tokens.shape[1], size)), dim=1
    ):
        done += part.shape[1]
        mask = torch.ones_like(tokens[:, :done])
        output = model(input_ids=part, attention_mask=mask, **past)
        past = {key: output[key] for key in ("past_key_values", "cache_params") if key in output}
        # A hybrid's logits lie in memory that its next call overwrites.
        yield torch.as_tensor(output.logits).to(torch.float32, copy="cache_params" in past)


def processor() -> str:
    """Returns the CPU's name."""
    return str(openvino.Core().get_property("CPU", "FULL_DEVICE_NAME")).strip()


def in_genai(folder: Path, **properties: str) -> Any:
    """Returns the export in GenAI's pipeline for its kind, on the CPU."""
    import openvino_genai

    sees = ir.is_multimodal(folder)
    return (openvino_genai.VLMPipeline if sees else openvino_genai.LLMPipeline)(
        folder, "CPU", **properties
    )


def timed(
    folder: Path, prompt: NDArray[np.int64], new_tokens: int, runs: int
) -> list[tuple[float, float]]:
    """Returns for each run in GenAI the milliseconds to the first token, and per later one."""
    import openvino_genai

    pipeline = in_genai(folder)
    settings = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
    timings = []
    for run in range(runs):  # GenAI would recall a prompt that it has seen.
        tokens = np.roll(prompt, run, axis=1)
        if isinstance(pipeline, openvino_genai.VLMPipeline):  # It takes only text.
            text = pipeline.get_tokenizer().decode(tokens[0].tolist())
            measured = pipeline.generate(text, generation_config=settings).perf_metrics
        else:
            measured = pipeline.generate(openvino.Tensor(tokens), settings).perf_metrics
        timings.append((measured.get_ttft().mean, measured.get_tpot().mean))
    return timings


def speed(export: Export, p: Params, text: Examples) -> dict[str, Any]:
    """Times the export beside the float one."""
    if not p.speed.enabled:
        return {"metrics": {}}
    metrics, notes = compare(export.folder, export.prepared / ir.TRACE, text.tokens, p.speed)
    return {"metrics": metrics, **notes}


def compare(
    export: Path, original: Path, text: NDArray[np.int32], settings: Speed
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the speeds, and the conditions under which they hold. `text` gives the prompt."""
    config = json.loads((export / "config.json").read_bytes())
    context = (config.get("text_config") or config).get("max_position_embeddings")
    if context:
        new = min(settings.new_tokens, context // 2)
        fitting = {"new_tokens": new, "prompt_tokens": min(settings.prompt_tokens, context - new)}
        settings = settings.model_copy(update=fitting)
    prompt = np.resize(text, settings.prompt_tokens).astype(np.int64)[None]
    ours, theirs = (_measure(folder, prompt, settings) for folder in (export, original))
    speedup = round(ours["tokens_per_second"] / theirs["tokens_per_second"], 2)
    notes = {"device": processor(), **settings.model_dump(exclude={"enabled"})}
    return ours | {"speedup": speedup, "original": theirs}, notes


def _measure(folder: Path, prompt: NDArray[np.int64], settings: Speed) -> dict[str, float]:
    artifacts.read_manifest(folder)
    _warm_up, *runs = timed(folder, prompt, settings.new_tokens, 1 + settings.runs)
    first, later = (median(column) for column in zip(*runs, strict=True))
    return {"tokens_per_second": round(1000 / later, 2), "time_to_first_token_ms": round(first, 1)}
