"""Accuracy against time: Quantmill and its peers, on the `benchmark` preset and the same tokens.

Results add up in the work folder, so `--only` can run a few contenders at a time.
"""

import contextlib
import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import contenders, protocol
from benchmarks.protocol import Results
from stages.core.base import errors
from stages.core.runner import failures


@dataclass(frozen=True)
class Contender:
    title: str
    method: str  # see `contenders.run`
    windows: int  # that it learns from
    init: str = "gptq"
    after: str | None = None  # the contender whose result it starts from, and whose time it adds


CONTENDERS = {
    "rtn": Contender("Plain rounding", "compress", 0, "rtn"),
    "awq": Contender("NNCF AWQ + scale estimation", "compress", 64, "awq"),
    "nncf-gptq": Contender("NNCF AWQ + scale estimation + GPTQ", "nncf_on_ir", 64),
    "stock": Contender("Stock NNCF tuning loop", "stock_loop", 256),
    "auto-round": Contender("auto-round", "auto_round", 64),
    "gptq-64": Contender("Quantmill compress, 64 windows", "compress", 64),
    "gptq": Contender("Quantmill compress", "compress", 256),
    "tuned": Contender("Quantmill compress + finetune", "finetune", 256, after="gptq"),
}


def main() -> None:
    options = protocol.options(__doc__, CONTENDERS, "benchmark")
    for package in ["matplotlib", *["auto_round"] * ("auto-round" in options.only)]:
        if not importlib.util.find_spec(package):
            raise errors.UserError(f"{package} is not installed. Run `make peers`.")
    with protocol.entered(options) as work:
        if options.only and not work.results:  # Earlier results were made from the same tokens.
            contenders.run_stages(
                "resolve", "preflight", "corpus", "tokenize", "rotate", "selection"
            )
        for name in options.only:
            found = _measure(name, work.values, work.results, options.test, options.test_windows)
            work.record(name, found)
    print(f"\n{work.values['model']}\n\n{table(work.results)}")
    plot(work.results, options.folder / "accuracy.svg")


def _measure(
    name: str, values: dict[str, Any], results: Results, test: Path, test_windows: int
) -> dict[str, float]:
    """In a folder and a process of its own."""
    contender = CONTENDERS[name]
    if contender.after and contender.after not in results:
        raise errors.UserError(f"{name} starts from {contender.after}. Add that to --only.")
    home = Path(contender.after or name)
    start = {"init": contender.init, "calibration_samples": max(1, contender.windows)}
    own = values | {"compress": values["compress"] | start}
    protocol.branch(home, own, ("pins", "tokens", "rotation", "selection"))
    print(f"\n{contender.title}", flush=True)
    with (
        contextlib.chdir(home),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        found = pool.submit(contenders.run, contender.method, test, test_windows).result()
    if contender.after:
        found["seconds"] += results[contender.after]["seconds"]
    return found


def table(results: Results) -> str:
    rows = ["| Method | Windows | KL | Top-1 | Perplexity | Minutes |", "|---|---|---|---|---|---|"]
    for name, contender in CONTENDERS.items():
        if found := results.get(name):
            rows.append(
                f"| {contender.title} | {contender.windows} | {found['kl']:.4f} "
                f"| {found['top1']:.3f} | {found['perplexity']:.2f} | {found['seconds'] / 60:.1f} |"
            )
    return "\n".join(rows)


def plot(results: Results, file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, found in results.items():
        title, point = CONTENDERS[name].title, (found["seconds"] / 60, found["kl"])
        colour = "tab:blue" if title.startswith("Quantmill") else "dimgray"
        axes.scatter(*point, color=colour)
        axes.annotate(title, point, (5, 4), textcoords="offset points", color=colour, fontsize=9)
    axes.set(xlabel="Minutes", ylabel="KL divergence from the float model (lower is better)")
    axes.set(xlim=(0, 1.35 * axes.get_xlim()[1]), ylim=(0, 1.05 * axes.get_ylim()[1]))
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "quantmill"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None, "Format": None, "Type": None})


if __name__ == "__main__":
    failures.run(main)
