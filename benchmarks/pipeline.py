"""Takes a random model of a real shape through `dvc repro`, and measures each stage.

It needs no network. A random model hardly ever ends an answer, so generation takes its longest, and
its scores mean nothing. The same command with the same --folder goes on where it was stopped.
"""

import argparse
import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from ruamel.yaml import YAML

from benchmarks import measured_stage, peaks, random_models
from benchmarks.measured_stage import Record
from quantmill import template
from stages.core.errors import UserError
from stages.core.pipeline import failures

CHATS, CHAT_TOKENS = 128, 2048
SFT = {"finetune.objective": "sft", "data.source": "data/chats.jsonl"}
_MODELS = {"model": "model", "wwb.similarity_model": "encoder"}
_MODELS["selection.similarity_model"] = "encoder"
_DVC, _LOG, _SHOWN_LINES = "dvc", "dvc.log", 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=random_models.SHAPES, required=True)
    parser.add_argument("--blocks", type=int, help="fewer than the real model has")
    parser.add_argument("--gpu-gb", type=float, help="cap each stage's memory on the GPU")
    parser.add_argument("--folder", type=Path, help="keep the run here; by default it is deleted")
    parser.add_argument("--sft", action="store_true", help=f"tune on {CHATS} long chats")
    parser.add_argument("-S", dest="values", action="append", default=[], metavar="NAME=VALUE")
    given = parser.parse_args()
    if given.gpu_gb is not None and not (given.gpu_gb > 0 and torch.cuda.is_available()):
        raise UserError("--gpu-gb needs a number above 0, and a GPU that torch can use.")
    values: dict[str, Any] = dict(SFT) if given.sft else {}
    for name, _, text in (setting.partition("=") for setting in given.values):
        values[name] = YAML(typ="safe").load(text)
    with tempfile.TemporaryDirectory() as temporary:
        folder = (given.folder or Path(temporary)).resolve()
        make_folder(folder, random_models.config_of(given.shape, given.blocks), values)
        passed = _reproduce(folder, given.gpu_gb)
        print(f"\n{table(measured_stage.records(folder))}")
        if not passed:
            lines = (folder / _LOG).read_text("utf-8", "replace").splitlines()[-_SHOWN_LINES:]
            raise UserError("\n".join(["the pipeline failed. Its log ends with:", *lines]))


def make_folder(
    folder: Path, config: transformers.PreTrainedConfig, values: dict[str, Any]
) -> None:
    """Writes the pipeline with these parameters, and the models unless they are there."""
    marker, shape = folder / "shape.json", config.to_json_string()
    if marker.exists() and marker.read_text("utf-8") != shape:
        raise UserError(f"{folder} holds a run of another shape. Name another --folder.")
    if not marker.exists() and any(folder.glob("*")):
        raise UserError(f"{folder} holds other files. Name an empty --folder.")
    (folder / measured_stage.RECORDS).mkdir(parents=True, exist_ok=True)
    marker.write_text(shape, "utf-8")
    if not (folder / ".dvc").exists():
        subprocess.run(
            [sys.executable, "-m", _DVC, "init", "-q", "--no-scm"], cwd=folder, check=True
        )
    for file, source in template.files("llm").items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / file)
    (folder / ".dvc/config.local").write_text("[core]\n    no_scm = true\n", "utf-8")
    params = (yaml := YAML()).load(folder / "params.yaml")
    for name, value in (_MODELS | values).items():
        section, _, key = name.rpartition(".")
        if key not in (parent := params.get(section, {}) if section else params):
            raise UserError(f"params.yaml has no {name}. Give -S NAME=VALUE, such as -S lr=1e-4.")
        parent[key] = value
    yaml.dump(params, folder / "params.yaml")
    if not (chats := folder / "data/chats.jsonl").exists():  # It is written last.
        random_models.save(folder / "model", config)
        random_models.save_encoder(folder / "encoder")
        _write_chats(chats, transformers.AutoTokenizer.from_pretrained(folder / "model"))
        torch.cuda.empty_cache()


def _write_chats(file: Path, tokenizer: transformers.PreTrainedTokenizerBase) -> None:
    """Each has CHAT_TOKENS tokens, of which three quarters are the reply."""
    text, draw = (peaks.ROOT / "data/train_prompts.txt").read_text("utf-8"), random.Random(0)
    words = [word for word in sorted({*text.split()}) if len(tokenizer.tokenize(f" {word}")) == 1]

    def chat(asked: int, replied: int) -> list[dict[str, str]]:
        return [
            {"role": role, "content": " ".join(["a", *draw.choices(words, k=length)])}
            for role, length in (("user", asked), ("assistant", replied))
        ]

    frame = len(tokenizer.tokenize(str(tokenizer.apply_chat_template(chat(0, 0), tokenize=False))))
    chats = (chat(CHAT_TOKENS // 4 - frame, 3 * CHAT_TOKENS // 4) for _ in range(CHATS))
    file.write_text("".join(json.dumps({"messages": turns}) + "\n" for turns in chats), "utf-8")


def _reproduce(folder: Path, gpu_gb: float | None) -> bool:
    """Runs DVC, whose stages find `measured_stage` under the name `python`."""
    (stand_in := folder / "bin/python").parent.mkdir(exist_ok=True)
    command = f'exec {shlex.quote(sys.executable)} -m benchmarks.measured_stage "$@"'
    stand_in.write_text(f"#!/bin/sh\n{command}\n", "utf-8")
    stand_in.chmod(0o755)
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    environment = os.environ | {
        "PATH": f"{stand_in.parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join([str(peaks.ROOT), *map(os.path.abspath, inherited)]),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        measured_stage.GPU_GB: str(gpu_gb or ""),
    }
    print(f"DVC's output goes to {folder / _LOG}", flush=True)
    (run := Record(_DVC, time.time())).write(folder)
    with (
        (folder / _LOG).open("ab", buffering=0) as log,
        subprocess.Popen(
            [sys.executable, "-m", _DVC, "repro"],
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process,
    ):
        for line in process.stdout or ():
            log.write(line)
            if re.match(rb"\S+ took [\d,]+ s\. ", line):
                print(
                    f"{time.time() - run.start:5.0f} s: {line.split(b'. ')[0].decode()}", flush=True
                )
    run.seconds, run.finished = time.time() - run.start, not process.returncode
    run.disk = peaks.disk_bytes(*(folder / name for name in measured_stage.WRITTEN))
    run.write(folder)
    return run.finished


def table(records: list[Record]) -> str:
    """Returns a row for each stage's last attempt, with DVC's own time after it."""
    rows: dict[str, tuple[Record, float]] = {}
    stopped: dict[str, float] = {}
    for record, following in zip(records, [*records[1:], None], strict=True):
        if record.stage == _DVC:
            run = record
            continue
        end = following.start if following and following.stage != _DVC else run.start + run.seconds
        earlier = rows.get(record.stage, (None,))[0]
        if earlier and not earlier.finished:
            stopped[record.stage] = stopped.get(record.stage, 0) + earlier.seconds
        elif earlier and record.stage == "resolve":  # Going on with a run repeats it.
            continue
        else:
            stopped.pop(record.stage, None)
        rows[record.stage] = record, max(0, end - record.start - record.seconds)
    lines = ["| Stage | Seconds | DVC after it | GB on the GPU | GB on the host | GB on disk |"]
    lines.append("|---" * 6 + "|")

    def add(name: str, group: list[tuple[Record, float]]) -> None:
        seconds = sum(record.seconds for record, _ in group), sum(after for _, after in group)
        peak = [
            max(getattr(record, part) for record, _ in group) for part in ("gpu", "host", "disk")
        ]
        cells = [name, *(f"{part:,.0f}" for part in seconds), *(f"{n / 1e9:,.1f}" for n in peak)]
        lines.append(f"| {' | '.join(cells)} |")

    for stage, row in rows.items():
        note = f", after {stopped[stage]:,.0f} s in stopped attempts" if stage in stopped else ""
        add(stage + ", unfinished" * (not row[0].finished) + note, [row])
    if rows:
        add("All", list(rows.values()))
    return "\n".join([*lines, "", f"The run leaves {run.disk / 1e9:,.1f} GB, besides the model."])


if __name__ == "__main__":
    failures.run(main)
