"""Time and memory of `tokenize`, `teacher` and `finetune`: the default data against ten times it.

Memory is the peak of what a stage's process holds other than mapped files, which needs Linux.
"""

import argparse
import contextlib
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from stages.core.base import pins
from stages.core.data import tokenization
from stages.core.model import loading
from stages.core.runner import failures, params, pinning

ROOT = Path(__file__).resolve().parents[1]
MEASURED = ("tokenize", "teacher", "finetune")


def main() -> None:
    shipped = params.load(ROOT / "presets/cpu.yaml")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=shipped.model)
    parser.add_argument("--layers", type=int, help="keep only so many blocks, to save time")
    parser.add_argument("--factor", type=int, default=10)
    options = parser.parse_args()
    checkpoint = pins.fetch(pinning.pin_model("--model", options.model)).resolve()

    values = shipped.model_dump()
    # The start has no bearing on these stages. The codes are frozen, as they are after GPTQ.
    values["compress"]["init"], values["finetune"]["frozen_share"] = "rtn", 1
    values["data"]["source"] = "text.txt"
    sizes = [shipped.data.samples, options.factor * shipped.data.samples]
    results: list[dict[str, tuple[float, int]]] = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(ROOT / "data", "data")
        values["model"] = str(_first_blocks(checkpoint, options.layers))
        values["wwb"]["similarity_model"] = values["model"]  # It is pinned, and never used.
        _write_text(Path("text.txt"), words=(sizes[1] + 200) * shipped.data.seqlen)
        for samples in sizes:
            values["data"]["samples"] = samples
            params.PARAMS_FILE.write_text(yaml.safe_dump(values))
            stages = ["resolve", "preflight", "corpus", "tokenize", "teacher"]
            stages += [] if results else ["rotate", "compress", "selection"]
            results.append({stage: _measure(stage) for stage in [*stages, "finetune"]})

    blocks = options.layers or "all"
    print(f"\n{options.model}, blocks: {blocks}, {sizes[0]} and {sizes[1]} sequences\n")
    print("| Stage | Seconds | Ratio | Peak memory, MB | Ratio |\n|---|---|---|---|---|")
    for stage in MEASURED:
        (seconds, peak), (more_seconds, more_peak) = (result[stage] for result in results)
        print(
            f"| `{stage}` | {seconds:.1f} and {more_seconds:.1f} | {more_seconds / seconds:.2f} "
            f"| {peak / 1e6:,.0f} and {more_peak / 1e6:,.0f} | {more_peak / peak:.2f} |"
        )


def _first_blocks(checkpoint: Path, count: int | None) -> Path:
    if count is None:
        return checkpoint
    model = loading.load(checkpoint)
    del model.base_model.layers[count:]
    model.config.num_hidden_layers = count
    model.save_pretrained("model")
    tokenization.load_tokenizer(checkpoint).save_pretrained("model")
    return Path("model").resolve()


def _write_text(file: Path, words: int) -> None:
    """Random lines of the shipped prompts' words. Their cost is that of any text."""
    known, draw = Path("data/train_prompts.txt").read_text("utf-8").split(), random.Random(0)
    lines = (" ".join(draw.choices(known, k=20)) + "\n" for _ in range(words // 20))
    file.write_text("".join(lines), encoding="utf-8")


def _measure(stage: str) -> tuple[float, int]:
    """Seconds and peak bytes."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, "-m", f"stages.{stage}"], env=environment) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(peak, sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))))
            time.sleep(0.02)
    if process.returncode:
        sys.exit(f"error: the {stage} stage failed, as it says above.")
    return time.perf_counter() - start, 1024 * peak


if __name__ == "__main__":
    failures.run(main)
