"""What rotations do for each start, on the `benchmark` preset, also with quantized activations.

Results add up in the work folder, so `--only` can run a few rows at a time.
"""

import contextlib
import functools
import shutil
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from benchmarks import contenders, in_memory, protocol, whole_logits
from benchmarks.protocol import Results, Work
from stages.core import paths
from stages.core.formats.openvino import ir, runtime
from stages.core.formats.settings import Evaluate
from stages.core.model import loading
from stages.core.pipeline import failures, pins
from stages.core.quant.rotation import low_bit_forward

METHODS = ("none", "hadamard", "learned")
ROWS = {f"{method}-{init}": (method, init) for init in ("rtn", "gptq") for method in METHODS}
SIMULATED = {"W4A8, simulated": 8, "W4A4, simulated": 4}
DEPLOYED = {
    "A8, KV8": Evaluate(kv_cache_precision="u8", dynamic_quantization_group_size=32),
    "A8, KV4": Evaluate(kv_cache_precision="u4", dynamic_quantization_group_size=32),
}


def main() -> None:
    options = protocol.options(__doc__, ROWS, "benchmark-rotation")
    with protocol.entered(options) as work:
        if options.only and not work.results:  # Earlier results were made from the same tokens.
            contenders.run_stages(*protocol.FIRST_STAGES, "teacher")
        for name in options.only:
            print(f"\n{name}", flush=True)
            work.record(name, _measure(*ROWS[name], work, options.test, options.test_windows))
    print(f"\n{work.values['model']}\n\n{table(work.results)}")


def _measure(method: str, init: str, work: Work, test: Path, windows: int) -> dict[str, float]:
    """Both starts share one rotation."""
    values = work.values | {
        "rotate": work.values["rotate"] | {"method": method},
        "compress": work.values["compress"] | {"init": init},
    }
    protocol.branch(
        Path(method),
        values,
        ("pins", "preflight", "tokens", "teacher", "prepared", "adapter"),
    )
    others = [row for name, row in work.results.items() if ROWS[name][0] == method]
    with contextlib.chdir(method):
        seconds = others[0]["seconds"] if others else contenders.run_stages("rotate")
        for stale in (paths.SENSITIVITY, paths.COMPRESSED):
            shutil.rmtree(stale, ignore_errors=True)
        contenders.run_stages("calibration", "sensitivity", "compress@openvino")
        return score(test, windows) | {"seconds": seconds}


def score(text: Path, windows: int) -> dict[str, float]:
    """Of the untuned student in the current folder, and of its export."""
    contenders.write_export()
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    test = contenders.spread_windows(checkpoint, text, windows)
    original = _remembered(functools.partial(contenders.logits, loading.load(checkpoint)))

    def compare(model: object) -> whole_logits.Scores:
        return whole_logits.compare(functools.partial(contenders.logits, model), original, test)

    exact = compare(runtime.compiled(contenders.EXPORT, runtime.EXACT))
    scores = {"kl": exact.kl, "perplexity": exact.perplexity}
    scores["size_mb"] = ir.size_bytes(contenders.EXPORT) / 1e6
    for column, settings in DEPLOYED.items():
        scores[column] = compare(runtime.compiled(contenders.EXPORT, settings)).kl
    student = in_memory.dequantized()
    for column, bits in SIMULATED.items():
        with low_bit_forward.low_bits(student, bits, low_bit_forward.FLOAT_BITS):
            scores[column] = compare(student).kl
    return scores


def _remembered(logits: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    seen: dict[bytes, Tensor] = {}

    def recall(tokens: Tensor) -> Tensor:
        if (key := tokens.numpy().tobytes()) not in seen:
            seen[key] = logits(tokens)
        return seen[key]

    return recall


def table(results: Results) -> str:
    columns = [*DEPLOYED, *SIMULATED]
    rows = [["Start", "Rotation", "KL", "Perplexity", "MB", *columns]]
    rows.append(["---"] * len(rows[0]))
    for name, (method, init) in ROWS.items():
        if row := results.get(name):
            cells = [f"{row['kl']:.4f}", f"{row['perplexity']:.2f}", f"{row['size_mb']:.0f}"]
            rows.append([init, method, *cells, *(f"{row[column]:.3f}" for column in columns)])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    if learned := [row for name, row in results.items() if ROWS[name][0] == "learned"]:
        lines.append(f"\nLearning the rotations took {learned[0]['seconds'] / 60:.1f} minutes.")
    return "\n".join(lines)


if __name__ == "__main__":
    failures.run(main)
