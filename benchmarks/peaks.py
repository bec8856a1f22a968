"""Runs a process, and measures its time and its peak memory other than mapped files (on Linux)."""

import os
import random
import re
import subprocess
import sys
import time
from contextlib import suppress
from itertools import chain
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def of_stage(stage: str) -> tuple[float, int]:
    """Returns the seconds and the peak bytes of a stage in the current folder."""
    return of_python("-m", *f"stages.{stage}".split("@"))


def of_python(*arguments: str) -> tuple[float, int]:
    """Returns the seconds and the peak bytes of `python` with these arguments."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, *arguments], env=environment) as process:
        while process.poll() is None:
            peak = max(peak, held_bytes(process.pid))
            time.sleep(0.02)
    if process.returncode:
        sys.exit(f"error: {arguments[-1]} failed, as it says above.")
    return time.perf_counter() - start, peak


def held_bytes(pid: int) -> int:
    """Returns the memory that a process holds now, other than mapped files."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)))


def disk_bytes(*folders: Path) -> int:
    """Returns what their files take up. Files that are linked to each other count once."""
    sizes = {}
    for parent, _, names in chain.from_iterable(map(os.walk, folders)):
        for name in names:
            with suppress(FileNotFoundError):  # A stage may be at work there.
                status = Path(parent, name).lstat()
                sizes[status.st_ino] = 512 * status.st_blocks
    return sum(sizes.values())


def write_text(file: Path, words: int) -> None:
    """Writes random lines of the shipped prompts' words. Their cost is that of any text."""
    known, draw = (ROOT / "data/train_prompts.txt").read_text("utf-8").split(), random.Random(0)
    lines = (" ".join(draw.choices(known, k=20)) + "\n" for _ in range(words // 20))
    file.write_text("".join(lines), encoding="utf-8")
