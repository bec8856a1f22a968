"""Sets the estimate beside this machine: `quantmill estimate`, and the warnings of `preflight`."""

import argparse
import json
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from stages.core import params, paths
from stages.core.errors import UserError
from stages.core.model import devices, loading
from stages.core.pipeline import disk, estimate, failures, pinning, pins, world_size
from stages.core.pipeline.estimate import Estimate
from stages.core.pipeline.settings import Params
from stages.core.report import pages


def main(arguments: list[str] | None = None) -> None:
    """Prints the estimate for params.yaml."""
    parser = argparse.ArgumentParser(prog="quantmill estimate")
    parser.add_argument("--gpus", type=int)
    parser.add_argument("--json", action="store_true")
    given, p = parser.parse_args(arguments), params.load()
    found = for_parameters(p, given.gpus)
    if given.json:
        stages = {
            name: {key: round(getattr(one, key)) for key in ("host", "gpu", "disk", "working_disk")}
            for name, one in found.stages.items()
        }
        print(
            json.dumps(
                {"stages": stages, "export": found.export_bytes, "seconds": round(found.seconds)},
                indent=2,
            )
        )
        return
    print(f"{p.model}\n\n{table(found)}")
    for warning in shortages(found) if given.gpus is None else ():
        print(warning)


def warn() -> None:
    """Prints what the machine lacks for the present parameters."""
    for warning in shortages(for_parameters(params.load_all(Params))):
        print(warning)


def for_parameters(p: Params, gpus: int | None = None) -> Estimate:
    """Returns the estimate on this machine's devices, or else on so many `gpus` with bf16."""
    if gpus is None:
        where = devices.placement(p.runtime)
        ranks = world_size.count(p.finetune.processes, p.runtime, torch.cuda.device_count())
    else:
        bf16 = p.runtime.dtype == "bf16" or (gpus and p.runtime.dtype == "auto")
        dtype, ranks = torch.bfloat16 if bf16 else torch.float32, max(1, gpus)
        where = devices.Placement(torch.device("cuda" if gpus else "cpu"), dtype)
    config = _config("model", p.model, p)
    teacher = _config("teacher.model", p.teacher.model, p) if p.teacher.model else config
    return estimate.of(config, teacher, p, where, ranks)


def table(found: Estimate) -> str:
    """Returns the estimate as text."""
    rows = [["Stage", "Host memory", "GPU memory", "Output", "Working files"]]
    for name, one in found.stages.items():
        counts = one.host, one.gpu, one.disk, one.working_disk
        rows.append([name, *(f"{count / 1e9:,.2f} GB" if count else "-" for count in counts)])
    return pages.aligned(rows) + (
        f"\n\nThe export's weights take {disk.size(found.export_bytes)}, and the checkpoint's "
        f"{disk.size(found.checkpoint_bytes)}.\nOne run needs about {disk.size(found.disk())} of "
        "disk besides the checkpoint, with DVC's cache.\n"
        f"It takes roughly {found.seconds / 60:,.0f} minutes, to calibrate on "
        f"{found.work.calibration:,} tokens with {found.work.train:,} of training data, in "
        f"sequences of {found.work.seqlen:,}.\nIf your data has more, or longer conversations, "
        "set data.samples and data.seqlen to see what that needs."
    )


def shortages(found: Estimate) -> list[str]:
    """Returns a warning for each stage that needs more than this machine has."""
    limits = {"host": devices.host_memory()[0]}
    if torch.cuda.is_available():
        limits["gpu"] = torch.cuda.get_device_properties(0).total_memory
    warnings = [
        f"warning: {name} needs about {disk.size(getattr(one, kind))} of "
        f"{'GPU ' * (kind == 'gpu')}memory, and this machine has {disk.size(limit)}: {one.advice}."
        for name, one in found.stages.items()
        for kind, limit in limits.items()
        if getattr(one, kind) > limit
    ]
    if found.disk() > (free := disk.free(Path("out"))):
        warnings.append(
            f"warning: a whole run needs about {disk.size(found.disk())} of disk, and "
            f"{disk.size(free)} is free: free some, or lower data.samples, data.seqlen or "
            "compress.calibration_samples."
        )
    return warnings


def _config(key: str, name: str, p: Params) -> PreTrainedConfig:
    local = (paths.locate(name) / "config.json").is_file()
    pin = (
        pins.Pin("local", name)
        if local
        else pinning.pin_with_base(key, name, p.runtime.trust_remote_code)
    )
    config = loading.load_config(pins.fetch_config(pin.base or pin))
    if not loading.is_causal(config):
        raise UserError(f"{key}: {name} is no causal language model. Choose a decoder-only one.")
    return config


if __name__ == "__main__":
    failures.run(main)
