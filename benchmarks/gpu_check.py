"""Tries this machine in ten minutes at most, with no network, on random weights of real shapes.

It runs the GPU tests, and takes a few blocks of an 8B model through the whole pipeline. Without a
GPU it does the same at a tiny size.
"""

import argparse
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

import torch

from benchmarks import measured_stage, peaks, pipeline
from stages.core.model import devices
from stages.core.pipeline import failures
from stages.core.pipeline.sections import Runtime

_LIBRARIES = ("quantmill", "torch", "transformers", "nncf", "openvino", "optimum-intel", "dvc")
_BLOCKS = 6  # With fewer, it would count as a small model, which OpenVINO scores on the CPU.
_8B = ["--shape=Llama-3.1-8B", f"--blocks={_BLOCKS}"]
_TINY = ["--shape=tiny", "-Sdata.samples=16", "-Sdata.seqlen=64", "-Swwb.samples=4"]
_TINY += ["-Scompress.calibration_samples=16", "-Swwb.max_new_tokens=8"]
_SECONDS, _TEST_SECONDS = 580, 150
_SHOWN_LINES = 60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=peaks.ROOT / "logs/gpu-check.txt")
    parser.add_argument("-S", dest="values", action="append", default=[], metavar="NAME=VALUE")
    given, where = parser.parse_args(), devices.placement(Runtime())
    end, gpu = time.monotonic() + _SECONDS, where.device.type == "cuda"
    print(report := _machine(where))
    given.report.parent.mkdir(parents=True, exist_ok=True)
    failed = []
    # The folder of temporary files may lie in memory.
    with tempfile.TemporaryDirectory(dir=given.report.parent.resolve()) as folder:
        options = [*(_8B if gpu else _TINY), *(f"-S{value}" for value in given.values)]
        parts = {
            "GPU tests": (["pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"], _TEST_SECONDS),
            "The pipeline": (["benchmarks.pipeline", "--folder", folder, *options], _SECONDS),
        }
        for title, (command, most_seconds) in parts.items():
            print(f"\n{title} …", flush=True)
            passed, text = run_module(command, min(most_seconds, end - time.monotonic()))
            print(text)
            report += f"\n\n{title}\n{text}"
            failed += [title] * (not passed)
        records = measured_stage.records(Path(folder))
    if records and not records[0].seconds:  # It was stopped before it could print its table.
        print(table := pipeline.table(records))
        report += f"\n\n{table}"
    given.report.write_text(report + "\n", encoding="utf-8")
    print(f"\nWith a bug report, send {given.report}, your params.yaml and the stage's last lines.")
    seconds = {record.stage: record.seconds for record in records if record.finished}
    if gpu and not given.values and "compress@openvino" in seconds:
        print(prediction((seconds["sensitivity"] + seconds["compress@openvino"]) / _BLOCKS))
    if failed:
        sys.exit(f"error: these did not pass: {', '.join(failed)}.")


def _machine(where: devices.Placement) -> str:
    versions = {package.name: package.version for package in metadata.distributions()}
    lines = [
        f"{platform.platform()}, Python {platform.python_version()}, {os.cpu_count()} cores",
        ", ".join(f"{name} {version}" for name, version in versions.items() if name in _LIBRARIES),
        f"built for CUDA {torch.version.cuda}; computing on {where.device} in {where.dtype}",
        f"/dev/shm has {shutil.disk_usage('/dev/shm').total / 1e9:.1f} GB",
    ]
    if where.device.type != "cuda":
        return "\n".join([*lines, "There is no GPU, so the sizes are tiny and the GPU tests skip."])
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv"]
        lines.append(subprocess.run(query, capture_output=True, text=True, check=False).stdout)
    return "\n".join(lines)


def run_module(command: list[str], seconds: float) -> tuple[bool, str]:
    """Returns whether the module ended well in time, and the end of what it printed."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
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


def prediction(block_seconds: float) -> str:
    """Returns a line on whole models, given the time of an 8B's block on its 262,144 tokens.

    A 70B has 80 blocks to the 8B's 32, each with 3.9 times the weights and twice the tokens.
    """
    small, large = 32 * block_seconds / 60, 80 * 3.9 * 2 * block_seconds / 60
    return (
        f"On this GPU, `sensitivity` and `compress` should take at most {small:,.0f} minutes for "
        f"an 8B model, and {large:,.0f} for a 70B."
    )


if __name__ == "__main__":
    failures.run(main)
