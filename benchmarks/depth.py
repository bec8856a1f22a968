"""Peak memory of `compress` and of an export, on random bf16 Llamas of one width and two depths."""

import argparse
import contextlib
import shutil
import tempfile
from pathlib import Path

import yaml

from benchmarks import peaks, protocol, random_models
from stages.core import paths
from stages.core.data import tokenization
from stages.core.formats.openvino import ir
from stages.core.pipeline import checks, failures, pinning, pins

_MEASURED = ("sensitivity", "compress@openvino", "export@openvino")
_STAGES = (*protocol.FIRST_STAGES, "rotate", "calibration", *_MEASURED[:2], "finetune@openvino")
_IMPORTS = "import time, stages.core.formats.openvino.writer; time.sleep(0.1)"


def main() -> None:
    values = protocol.small_sizes()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512, help="a multiple of 64")
    parser.add_argument("--blocks", type=int, nargs=2, default=[6, 24])
    parser.add_argument("--windows", type=int, default=8, help="of 128 tokens, to calibrate on")
    options = parser.parse_args()
    tokenizer = tokenization.load_tokenizer(pins.fetch(pinning.pin_model("model", values["model"])))

    values["data"] |= {"source": "text.txt", "samples": options.windows}
    values["model"] = values["wwb"]["similarity_model"] = "model"  # The latter is never used.
    values["finetune"]["epochs"] = 0
    _, imports = peaks.of_python("-c", _IMPORTS)
    rows = []
    for count in options.blocks:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            shutil.copytree(peaks.ROOT / "data", "data")
            peaks.write_text(
                Path("text.txt"), words=(options.windows + 200) * values["data"]["seqlen"]
            )
            paths.PARAMS.write_text(yaml.safe_dump(values))
            random_models.llama(options.width, count, len(tokenizer)).save_pretrained(
                "model", max_shard_size="50MB"
            )
            tokenizer.save_pretrained("model")
            held = {stage: peaks.of_stage(stage)[1] for stage in (*_STAGES, _MEASURED[-1])}
            stored = checks.used_disk(paths.COMPRESSED) / ir.size_bytes(paths.EXPORTS / "openvino")
            rows.append(
                (count, checks.used_disk(Path("model")), *map(held.__getitem__, _MEASURED), stored)
            )

    print(f"\nWidth {options.width}. The imports of an export take {imports / 1e6:,.0f} MB.\n")
    print(
        "| Blocks | Checkpoint, MB | `sensitivity`, MB | `compress`, MB | ÷ first | Export, MB "
        "| Less imports, ÷ checkpoint | `out/compressed` ÷ export |"
    )
    print("|---" * 8 + "|")
    for count, size, measuring, compress, export, stored in rows:
        print(
            f"| {count} | {size / 1e6:,.0f} | {measuring / 1e6:,.0f} "
            f"| {compress / 1e6:,.0f} | {compress / rows[0][3]:.2f} "
            f"| {export / 1e6:,.0f} | {(export - imports) / size:.2f} | {stored:.2f} |"
        )


if __name__ == "__main__":
    failures.run(main)
