"""What tuning gains on held-out data: in float, and in the INT4 export with each way of absorbing.

The float row is the first part of `reround`, which is plain LoRA on the float model.
"""

import argparse
import contextlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from benchmarks import contenders, protocol
from stages.core import params, paths
from stages.core.pipeline import artifacts, failures

_SHARED = (*protocol.FIRST_STAGES[:-1], "calibration", "teacher", "references", "rotate")
_LEARNING = ("tune_float", "sensitivity", "compress@openvino", "finetune@openvino")
_SCORING = ("export_float", "score_initial@openvino", "export@openvino", "score@openvino")
_WAYS = ("quantizer", "reround")


@dataclass(frozen=True)
class Row:
    before: float
    after: float
    seconds: float | None = None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="text or conversations")
    parser.add_argument("--teacher", help="distil from this model, in place of `sft`")
    parser.add_argument("--seqlen", type=int, default=128)
    parser.add_argument("--samples", type=int, help="instead of the usual number")
    parser.add_argument("--test-samples", type=int, help="instead of the usual number")
    parser.add_argument("--calibration-samples", type=int, default=32)
    parser.add_argument("--folder", type=Path, default=protocol.ROOT / "out/learning")
    given = parser.parse_args()
    if not given.data.exists():
        parser.error(f"{given.data} does not exist")

    values = protocol.small_sizes()
    values["data"] |= {"source": str(given.data.resolve()), "seqlen": given.seqlen}
    for key in ("samples", "test_samples"):
        values["data"][key] = getattr(given, key) or values["data"][key]
    values["compress"]["calibration_samples"] = given.calibration_samples
    values["teacher"]["model"] = given.teacher
    values["finetune"]["objective"] = "distill" if given.teacher else "sft"
    shutil.copytree(protocol.ROOT / "data", given.folder / "data", dirs_exist_ok=True)
    shutil.copyfile(protocol.ROOT / "revisions.yaml", given.folder / "revisions.yaml")
    os.environ["PYTHONPATH"] = str(protocol.ROOT)
    with contextlib.chdir(given.folder):
        rows = measure(values)
    print(f"\n{'KL to the teacher' if given.teacher else 'Cross-entropy'}\n\n{table(rows)}")


def measure(values: dict[str, Any]) -> dict[str, Row]:
    """Runs the stages in the current folder. Returns each model's loss on the test part."""
    values = values | {"wwb": values["wwb"] | {"samples": 0}, "speed": {"enabled": False}}
    paths.PARAMS.write_text(yaml.safe_dump(values))
    contenders.run_stages(*_SHARED)
    aim, rows, untuned = params.load().run.metric, {}, None
    for way in _WAYS:  # The first rounds the untuned model, which both are set beside.
        changed = values | {"finetune": values["finetune"] | {"absorb": way}}
        paths.PARAMS.write_text(yaml.safe_dump(changed))
        seconds = contenders.run_stages(*_LEARNING)
        contenders.run_stages(*_SCORING)
        scores = artifacts.read_manifest(paths.SCORES / "openvino")
        untuned = untuned or scores["initial"]
        rows[f"INT4, `{way}`"] = Row(untuned[aim], scores["metrics"][aim], seconds)
    original = scores["original"]
    return {"Float LoRA": Row(original[aim], scores.get("float", original)[aim])} | rows


def table(rows: dict[str, Row]) -> str:
    lines = ["| Model | Before | After | Gain | ÷ float's | Minutes |", "|---|---|---|---|---|---|"]
    in_float = rows["Float LoRA"].before - rows["Float LoRA"].after
    for name, row in rows.items():
        gain = row.before - row.after
        share = f"{gain / in_float:.2f}" if in_float else ""
        minutes = "" if row.seconds is None else f"{row.seconds / 60:.1f}"
        lines.append(
            f"| {name} | {row.before:.4f} | {row.after:.4f} | {gain:.4f} | {share} | {minutes} |"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    failures.run(main)
