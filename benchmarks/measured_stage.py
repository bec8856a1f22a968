"""Stands in for `python` in a stage's command: runs the stage, and records what it takes.

`benchmarks.pipeline` puts it on DVC's path. The record is rewritten every few seconds, so that a
stage that is killed leaves one too.
"""

import json
import os
import runpy
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path

from benchmarks import peaks

GPU_GB = "QUANTMILL_BENCHMARK_GPU_GB"  # in the environment
RECORDS = Path("records")  # in the pipeline's folder
WRITTEN = Path("out"), Path(".dvc/cache")
_POLL_SECONDS, _POLLS_PER_WRITE = 0.05, 40


@dataclass
class Record:
    """One attempt at a stage, with its peaks in bytes."""

    stage: str
    start: float
    seconds: float = 0
    gpu: int = 0
    host: int = 0
    disk: int = 0
    finished: bool = False

    def write(self, folder: Path) -> None:
        """Replaces the attempt's file in one step."""
        (draft := folder / RECORDS / "draft").write_text(json.dumps(asdict(self)), "utf-8")
        draft.replace(draft.with_name(f"{self.start:.6f}.json"))


def records(folder: Path) -> list[Record]:
    """Returns every attempt in a pipeline's folder, the oldest first."""
    files = sorted((folder / RECORDS).glob("*.json"))
    return [Record(**json.loads(file.read_text("utf-8"))) for file in files]


def main() -> None:
    _, _, module, *entry = sys.argv
    record = Record("@".join([module.removeprefix("stages."), *entry]), time.time())
    ended = threading.Event()
    (watcher := threading.Thread(target=_watch, args=(record, ended))).start()
    try:
        if gigabytes := os.environ.get(GPU_GB):
            _cap(float(gigabytes) * 1e9)
        sys.argv = [module, *entry]
        runpy.run_module(module, run_name="__main__", alter_sys=True)
        record.finished = True
    finally:
        ended.set()
        watcher.join()
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            record.gpu = max(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count())))
        _save(record)


def _cap(limit: float) -> None:
    import torch

    for gpu in range(torch.cuda.device_count()):
        total = torch.cuda.get_device_properties(gpu).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total), gpu)


def _watch(record: Record, ended: threading.Event) -> None:
    for poll in count():
        record.host = max(record.host, peaks.held_bytes(os.getpid()))
        if poll % _POLLS_PER_WRITE == 0:
            _save(record)
        if ended.wait(_POLL_SECONDS):
            return


def _save(record: Record) -> None:
    nameless = {}  # Working files that were unlinked at once take up the disk too.
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if not (status := descriptor.stat()).st_nlink:
                nameless[status.st_ino] = 512 * status.st_blocks
    record.disk = max(record.disk, peaks.disk_bytes(*WRITTEN) + sum(nameless.values()))
    record.seconds = time.time() - record.start
    record.write(Path())


if __name__ == "__main__":
    main()
