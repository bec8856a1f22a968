"""How fast an export generates in OpenVINO GenAI, on this CPU and with the runtime's defaults."""

import json
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.core.data.examples import Examples
from stages.core.evaluation.settings import Speed
from stages.core.formats.format import Export
from stages.core.formats.openvino import ir, runtime
from stages.core.pipeline import artifacts
from stages.core.pipeline.settings import Params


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
    notes = {"device": runtime.processor(), **settings.model_dump(exclude={"enabled"})}
    return ours | {"speedup": speedup, "original": theirs}, notes


def _measure(folder: Path, prompt: NDArray[np.int64], settings: Speed) -> dict[str, float]:
    artifacts.read_manifest(folder)
    _warm_up, *runs = runtime.timed(folder, prompt, settings.new_tokens, 1 + settings.runs)
    first, later = (median(column) for column in zip(*runs, strict=True))
    return {"tokens_per_second": round(1000 / later, 2), "time_to_first_token_ms": round(first, 1)}
