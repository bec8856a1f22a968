"""Whether a run can fit: `quantmill estimate`, and preflight's warnings."""

import argparse
import json
import math
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from stages.core import params, paths
from stages.core.errors import UserError
from stages.core.model import (
    devices,
    loading,
)
from stages.core.pipeline import checks, failures, needs, pinning, pins
from stages.core.pipeline.needs import USUAL_GPU, Estimate, Need
from stages.core.pipeline.settings import Params
from stages.core.report import pages


def for_parameters(p: Params, gpus: int | None = None, gpu_bytes: float = USUAL_GPU) -> Estimate:
    """Returns the estimate on this machine's devices, or else on so many `gpus` with bf16."""
    if gpus is None:
        where, gpu_bytes = devices.placement(p.runtime), _limits(p).get("gpu", 0)
        ranks = checks.process_count(p.finetune.processes, p.runtime, torch.cuda.device_count())
    else:
        bf16 = p.runtime.dtype == "bf16" or (gpus and p.runtime.dtype == "auto")
        dtype, ranks = torch.bfloat16 if bf16 else torch.float32, max(1, gpus)
        where = devices.Placement(torch.device("cuda" if gpus else "cpu"), dtype)
    config, merges = _config("model", p.model, p)
    teacher = _config("teacher.model", p.teacher.model, p)[0] if p.teacher.model else config
    with redirect_stdout(sys.stderr):  # The readers' notes are no part of the JSON.
        return needs.of(config, teacher, p, where, ranks, gpu_bytes, merges)


def _config(key: str, name: str, p: Params) -> tuple[PreTrainedConfig, bool]:
    """Returns the config, and whether it is that of an adapter's base. It hashes no checkpoint."""
    pin, remote_code = pins.Pin("local", name), p.runtime.trust_remote_code
    if not (paths.locate(name) / "config.json").is_file() or pins.is_adapter(pin):
        pin = pinning.pin_with_base(key, name, remote_code)
    config = loading.load_config(pins.fetch_config(pin.base or pin))
    if not loading.is_causal(config):
        raise UserError(f"{key}: {name} is no causal language model. Choose a decoder-only one.")
    return config, bool(pin.base)


def _limits(p: Params) -> dict[str, float]:
    """Returns this machine's bytes."""
    limits = {"host": devices.host_memory()[0], "disk": checks.free_disk(Path("out"))}
    if devices.placement(p.runtime).device.type == "cuda":
        limits["gpu"] = torch.cuda.get_device_properties(0).total_memory
    return dict(limits)


def _shortages(estimate: Estimate, limits: dict[str, float]) -> list[str]:
    advice = {
        "gpu sensitivity|gpu compress": "set compress.device to cpu",
        "\\w+ (tune_float|finetune)": "lower data.seqlen or compress.lora_rank, tune adapters, "
        "or on several GPUs set finetune.sharding to fsdp",
        "host prepare": "list a GGUF or compressed-tensors in export.formats instead",
        "host score@": "set speed.enabled to false",
        "": "lower data.seqlen, or choose a smaller model",
    }
    warnings = [
        f"warning: {name} needs about {checks.size_text(getattr(need, kind))} of "
        f"{'GPU ' * (kind == 'gpu')}memory, and there is {checks.size_text(limits[kind])}: "
        f"{next(fix for case, fix in advice.items() if re.match(case, f'{kind} {name}'))}."
        for name, need in estimate.stages.items()
        for kind in ("host", "gpu")
        if getattr(need, kind) > limits.get(kind, math.inf)
    ]
    if estimate.disk > limits.get("disk", math.inf):
        warnings.append(
            f"warning: a whole run needs about {checks.size_text(estimate.disk)} of disk, and "
            f"{checks.size_text(limits['disk'])} is free: free some, or list fewer export.formats."
        )
    return warnings


def warn() -> None:
    """Prints what this machine lacks for the present parameters."""
    p = params.load_all(Params)
    for warning in _shortages(for_parameters(p), _limits(p)):
        print(warning)


def main(arguments: list[str] | None = None) -> None:
    """Prints the estimate for params.yaml."""
    parser = argparse.ArgumentParser(prog="quantmill estimate")
    parser.add_argument("--gpus", type=int)
    parser.add_argument("--gpu-gb", type=float)
    parser.add_argument("--json", action="store_true")
    given, p = parser.parse_args(arguments), params.load()
    if given.gpu_gb is not None and (not 0 < given.gpu_gb < math.inf or given.gpus == 0):
        raise UserError("--gpu-gb is each GPU's memory. Give it a number above 0, and no --gpus 0.")
    gpus = 1 if given.gpu_gb and given.gpus is None else given.gpus
    gpu_bytes = given.gpu_gb * 1e9 if given.gpu_gb else USUAL_GPU
    estimate = for_parameters(p, gpus, gpu_bytes)
    warnings = _shortages(estimate, _limits(p) if gpus is None else {"gpu": gpu_bytes})
    stages, exports, work = estimate
    if given.json:
        by_stage = {
            name: dict(zip(Need._fields, map(round, need), strict=True))
            for name, need in stages.items()
        }
        totals = {"disk": round(estimate.disk), "seconds": round(estimate.seconds)}
        weights = {"export": exports[p.export.entries()[0].name], "exports": exports}
        print(json.dumps({"fits": not warnings, **totals, **weights, "stages": by_stage}, indent=2))
        return
    rows = [["Stage", "Host memory", "GPU memory", "Output", "Working files", "Minutes"]]
    for name, (seconds, gpu, host, *written) in stages.items():
        counts = host, gpu, *written
        rows.append(
            [name, *(checks.size_text(n) if n else "-" for n in counts), f"{seconds / 60:,.1f}"]
        )
    print(f"{p.model}\n\n{pages.aligned(rows)}\n")
    for name, size in exports.items():
        print(f"The weights of {name} take about {checks.size_text(size)}.")
    print(
        f"The run calibrates on {work.calibration:,} tokens, and has {work.train:,} to train on, "
        f"in sequences of up to {work.longest:,}.\nIt takes roughly {estimate.seconds / 60:,.0f} "
        f"minutes, and {checks.size_text(estimate.disk)} of disk besides the checkpoint."
    )
    place = "this machine" if gpus is None else f"a GPU of {checks.size_text(gpu_bytes)}"
    print(*warnings or [f"It fits {place}."] * (gpus != 0), sep="\n")


if __name__ == "__main__":
    failures.run(main)
