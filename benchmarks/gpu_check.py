"""Tries this machine in ten minutes at most, with no network, on random weights of real shapes.

It runs the GPU tests, compresses two blocks of an 8B model, and takes training steps beside NNCF's
own loop. Without a GPU it does the same at a tiny size.
"""

import argparse
import os
import platform
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import in_memory, peaks, random_models
from stages.core.data import batches, examples
from stages.core.model import devices, forward, loading, streaming
from stages.core.pipeline import failures
from stages.core.pipeline.sections import Runtime
from stages.core.quant import artifact
from stages.core.quant.settings import Compress

_LIBRARIES = ("quantmill", "torch", "transformers", "nncf", "openvino", "optimum-intel", "dvc")
_TINY: dict[str, Any] = {"width": 64, "blocks": 2, "vocabulary": 512}
_LLAMA_3 = {"vocabulary": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
_8B = _LLAMA_3 | {"width": 4096, "blocks": 2, "intermediate_size": 14_336, "vocabulary": 512}
_1B = _LLAMA_3 | {"width": 2048, "blocks": 2}  # NNCF's set-up takes minutes on wider layers.
_PREDICTED = "On this GPU, `sensitivity` and `compress` should take"
_SECONDS = 580
_SHOWN_LINES = 40


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=peaks.ROOT / "logs/gpu-check.txt")
    parser.add_argument("--compress-in", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    where = devices.placement(Runtime())
    if given.compress_in:
        return _compress(given.compress_in, where)

    end, gpu = time.monotonic() + _SECONDS, where.device.type == "cuda"
    print(report := _machine(where))
    with tempfile.TemporaryDirectory() as name:
        model = Path(name, "model")
        random_models.llama(**_1B if gpu else _TINY).save_pretrained(model)
        random_models.save_byte_tokenizer(model)
        sizes = ["--seqlen", "1024"] if gpu else ["--seqlen", "16", "--rank", "8", "--steps", "1"]
        steps = ["--model", str(model), *sizes, "--apart", "--only", "adapters", "frozen"]
        parts = {
            "GPU tests": ["pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"],
            "Compression": ["benchmarks.gpu_check", "--compress-in", name],
            "Training steps": ["benchmarks.step", *steps, "stock"],
        }
        failed = []
        for left, (title, command) in zip(range(len(parts), 0, -1), parts.items(), strict=True):
            print(f"\n{title} …", flush=True)
            passed, text = _run(command, (end - time.monotonic()) / (left + 0.25), gpu)
            if not passed and command[-1] == "stock":  # NNCF's own loop needs a compiler.
                text += (
                    "\nWithout NNCF's loop:\n" + _run(command[:-1], end - time.monotonic(), gpu)[1]
                )
            print(text)
            report += f"\n\n{title}\n{text}"
            failed += [title] * (not passed)
    given.report.parent.mkdir(parents=True, exist_ok=True)
    given.report.write_text(report + "\n", encoding="utf-8")
    print(f"\nWith a bug report, send {given.report}, your params.yaml and the stage's last lines.")
    predicted = (line for line in report.splitlines() if line.startswith(_PREDICTED))
    print(next(predicted, "No times are predicted, since no block was compressed on a GPU."))
    if failed:
        sys.exit(f"error: these did not pass: {', '.join(failed)}.")


def _machine(where: devices.Placement) -> str:
    lines = [
        f"{platform.platform()}, Python {platform.python_version()}, {os.cpu_count()} cores",
        ", ".join(f"{name} {metadata.version(name)}" for name in _LIBRARIES),
        f"built for CUDA {torch.version.cuda}; computing on {where.device} in {where.dtype}",
        f"/dev/shm has {shutil.disk_usage('/dev/shm').total / 1e9:.1f} GB",
    ]
    if where.device.type != "cuda":
        return "\n".join([*lines, "There is no GPU, so the sizes are tiny and the GPU tests skip."])
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv"]
        lines.append(subprocess.run(query, capture_output=True, text=True, check=False).stdout)
    return "\n".join(lines)


def _run(command: list[str], seconds: float, gpu: bool) -> tuple[bool, str]:
    """Returns whether the module ended well in time, and the end of what it printed."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
    environment["NNCF_EXTENSION_LOAD_TIMEOUT"] = "0"
    if not gpu:  # Compiling NNCF's quantizers would take longer than all the rest.
        environment |= {"TORCHDYNAMO_DISABLE": "1", "CXX": "false"}
    start = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", *command],
        cwd=peaks.ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
            outcome = "failed" if process.returncode else "passed"
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            os.killpg(process.pid, signal.SIGKILL)  # with its workers
            if isinstance(stop, KeyboardInterrupt):
                raise
            output, outcome = process.communicate()[0], "stopped, out of time,"
    lines = [
        *output.strip().splitlines()[-_SHOWN_LINES:],
        f"{outcome} after {time.monotonic() - start:.0f} s",
    ]
    return outcome == "passed", "\n".join(lines)


@torch.no_grad()
def _compress(folder: Path, where: devices.Placement) -> None:
    """Times GPTQ, and fails unless it comes closer to the float model than plain rounding does."""
    gpu = where.device.type == "cuda"
    shape, count, length = (_8B, 128, 2048) if gpu else (_TINY, 16, 64)
    random_models.llama(**shape).save_pretrained(checkpoint := folder / "blocks")
    rows = np.random.default_rng(0).integers(256, size=(count, length), dtype=np.int32)
    data = examples.join(examples.Example(row, np.ones(length, bool)) for row in rows)

    def hidden_states(weights: streaming.Replacements) -> torch.Tensor:
        exact = devices.Placement(where.device, torch.float32)
        model = streaming.stream(loading.load_mapped(checkpoint), weights, exact)
        return forward.hidden_states(model, batches.collate(data, [0], where.device))

    print(f"{shape['blocks']} blocks of width {shape['width']}, {count} × {length} tokens")
    errors, expected = {}, hidden_states({})
    for settings in (Compress(init="rtn"), Compress(init="gptq")):
        (work := folder / settings.init).mkdir()
        if gpu:
            torch.cuda.reset_peak_memory_stats()
        load, start = partial(loading.load_mapped, checkpoint), time.perf_counter()
        result = in_memory.compress_in(work, load, data, settings, where.device)
        seconds, on_gpu = (
            time.perf_counter() - start,
            torch.cuda.max_memory_allocated() if gpu else 0,
        )
        on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        found = hidden_states(artifact.read(result).replacements())
        errors[settings.init] = forward.relative_error(found, expected)
        print(
            f"{settings.init}: {seconds:.1f} s, {on_gpu / 1e9:.1f} GB on the GPU, "
            f"{on_host / 1e9:.1f} GB on the host so far, relative error {errors[settings.init]:.4f}"
        )
    if not errors["gptq"] < errors["rtn"]:
        sys.exit("error: GPTQ is no better than plain rounding here, which is a bug.")
    if gpu:
        print(prediction(seconds / shape["blocks"]))


def prediction(block_seconds: float) -> str:
    """Returns a line on whole models, given the time of an 8B's block on its 262,144 tokens.

    A 70B has 80 blocks to the 8B's 32, each with 3.9 times the weights and twice the tokens.
    """
    small, large = 32 * block_seconds / 60, 80 * 3.9 * 2 * block_seconds / 60
    return f"{_PREDICTED} about {small:,.0f} minutes for an 8B model, and {large:,.0f} for a 70B."


if __name__ == "__main__":
    failures.run(main)
