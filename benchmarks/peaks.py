"""Runs a process, and measures its time and its peak memory other than mapped files (on Linux)."""

import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def of_stage(stage: str) -> tuple[float, int]:
    """Returns the seconds and the peak bytes of a stage in the current folder."""
    return of_python("-m", f"stages.{stage}")


def of_python(*arguments: str) -> tuple[float, int]:
    """Returns the seconds and the peak bytes of `python` with these arguments."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, *arguments], env=environment) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(peak, sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))))
            time.sleep(0.02)
    if process.returncode:
        sys.exit(f"error: {arguments[-1]} failed, as it says above.")
    return time.perf_counter() - start, 1024 * peak


def write_text(file: Path, words: int) -> None:
    """Writes random lines of the shipped prompts' words. Their cost is that of any text."""
    known, draw = (ROOT / "data/train_prompts.txt").read_text("utf-8").split(), random.Random(0)
    lines = (" ".join(draw.choices(known, k=20)) + "\n" for _ in range(words // 20))
    file.write_text("".join(lines), encoding="utf-8")
