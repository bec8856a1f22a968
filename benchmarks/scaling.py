"""Time and memory of `tokenize`, `teacher` and `finetune`: the default data against ten times it.

Memory is the peak of what a stage's process holds other than mapped files, which needs Linux.
"""

import argparse
import contextlib
import shutil
import tempfile
from pathlib import Path

import yaml

from benchmarks import peaks, protocol
from stages.core import paths
from stages.core.data import tokenization
from stages.core.model import loading
from stages.core.pipeline import artifacts, failures, pinning, pins

ROOT = Path(__file__).resolve().parents[1]
MEASURED = ("tokenize", "teacher", "finetune@openvino")


def main() -> None:
    values = protocol.small_sizes()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=values["model"])
    parser.add_argument("--layers", type=int, help="keep only so many blocks, to save time")
    parser.add_argument("--factor", type=int, default=10)
    options = parser.parse_args()
    checkpoint = pins.fetch(pinning.pin_model("--model", options.model)).resolve()

    # The start has no bearing on these stages. The codes are frozen, as they are after GPTQ.
    values["compress"]["init"], values["finetune"]["frozen_share"] = "rtn", 1
    values["data"]["source"] = "text.txt"
    sizes = [160, options.factor * 160]
    results: list[dict[str, tuple[float, int]]] = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(ROOT / "data", "data")
        values["model"] = str(_first_blocks(checkpoint, options.layers))
        values["wwb"]["similarity_model"] = values["model"]  # It is pinned, and never used.
        peaks.write_text(Path("text.txt"), words=(sizes[1] + 200) * values["data"]["seqlen"])
        for samples in sizes:
            values["data"]["samples"] = samples
            paths.PARAMS.write_text(yaml.safe_dump(values))
            stages = ["resolve", "preflight", "tokenize", "teacher"]
            if not results:
                stages += ["prepare@openvino", "rotate", "tune_float", "calibration"]
                stages += ["sensitivity", "compress@openvino"]
                artifacts.write_manifest(paths.SELECTION, enabled=False)  # as `references` would
            results.append({stage: peaks.of_stage(stage) for stage in [*stages, MEASURED[-1]]})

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


if __name__ == "__main__":
    failures.run(main)
