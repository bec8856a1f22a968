"""Accuracy against size and time: Quantmill and its peers, on the same tokens.

Results add up in the work folder, so `--only` can run a few contenders at a time. `speed`
times the exports of another size against those that they were derived from.
"""

import contextlib
import importlib.util
import multiprocessing
import shutil
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import contenders, llama_cpp, protocol
from benchmarks.protocol import Results
from stages.core import errors, paths
from stages.core.formats.openvino import runtime
from stages.core.pipeline import artifacts, failures


@dataclass(frozen=True)
class Contender:
    title: str
    method: str  # see `contenders.run`
    windows: int  # that it learns from
    init: str = "gptq"
    after: str | None = None  # the contender whose result it starts from, and whose time it adds
    size_mb: float | None = None


CONTENDERS = {
    "rtn": Contender("Plain rounding", "compress", 0, "rtn"),
    "awq": Contender("NNCF AWQ + scale estimation", "compress", 64, "awq"),
    "nncf-gptq": Contender("NNCF AWQ + scale estimation + GPTQ", "nncf_on_ir", 64),
    "stock": Contender("Stock NNCF tuning loop", "stock_loop", 256),
    "auto-round": Contender("auto-round", "auto_round", 64),
    "auto-round-bf16": Contender("auto-round, in bf16", "auto_round_in_bf16", 64),
    "q4_0": Contender("llama.cpp Q4_0", "Q4_0", 64),
    "iq4_nl": Contender("llama.cpp IQ4_NL", "IQ4_NL", 64),
    "q4_k_m": Contender("llama.cpp Q4_K_M", "Q4_K_M", 64),
    "gptq-64": Contender("Quantmill", "compress", 64),
    "gptq-64-95": Contender("Quantmill, 95 MB", "compress", 64, after="gptq-64", size_mb=95),
    "openvino": Contender("Quantmill, in OpenVINO", "openvino", 64, after="gptq-64"),
    "gguf": Contender("Quantmill, in llama.cpp", "gguf", 64, after="gptq-64"),
    "compressed-tensors": Contender(
        "Quantmill, in Transformers", "compressed-tensors", 64, after="gptq-64"
    ),
    "gptq": Contender("Quantmill", "compress", 256),
    "gptq-95": Contender("Quantmill, 95 MB", "compress", 256, after="gptq", size_mb=95),
    "tuned": Contender("Quantmill, with finetune", "finetune", 256, after="gptq"),
}
_SHARED = ("pins", "preflight", "prepared", "tokens", "rotation", "selection", "adapter")
_CHARTED_PEERS = ("nncf-gptq", "auto-round", "q4_0", "iq4_nl", "q4_k_m")
_TIMED_ROUNDS, _TIMED_TOKENS = 5, 64


def main() -> None:
    options = protocol.options(__doc__, [*CONTENDERS, "speed"], "benchmark")
    chosen = [name for name in options.only if name in CONTENDERS]
    for package in ["matplotlib", *["auto_round"] * any("auto-round" in name for name in chosen)]:
        if not importlib.util.find_spec(package):
            raise errors.UserError(f"{package} is not installed. Run `make peers`.")
    if any("llama.cpp" in CONTENDERS[name].title for name in chosen):
        llama_cpp.run("results", "--version")
    with protocol.entered(options) as work:
        if chosen and not work.results:  # Earlier results were made from the same tokens.
            contenders.run_stages(*protocol.FIRST_STAGES, "rotate")
            artifacts.write_manifest(paths.SELECTION, enabled=False)  # as `references` would
        for name in chosen:
            scores = _measure(name, work.values, work.results, options.test, options.test_windows)
            work.record(name, scores)
    print(f"\n{work.values['model']}\n\n{table(work.results)}\n")
    for peer in ("auto-round", "auto-round-bf16"):
        if {"gptq-64", peer} <= work.results.keys():
            ours, theirs = (work.results[name]["seconds"] for name in ("gptq-64", peer))
            print(f"On 64 windows, Quantmill takes {ours / theirs:.3f} of the time of {peer}.")
    for name in work.results if "speed" in options.only else ():
        if CONTENDERS[name].size_mb:
            other = str(CONTENDERS[name].after)
            ratio = _relative_speed(
                *(options.folder / n / contenders.EXPORT for n in (name, other))
            )
            print(f"{name} generates {ratio:.2f} times as fast as {other}.")
    plot(work.results, options.folder / "accuracy.svg")


def _measure(
    name: str, values: dict[str, Any], results: Results, test: Path, test_windows: int
) -> dict[str, float]:
    """In a process of its own, and in its own folder unless it goes on from another's codes."""
    contender, after = CONTENDERS[name], CONTENDERS[name].after
    if after and after not in results:
        raise errors.UserError(f"{name} starts from {after}. Add that to --only.")
    home = Path(after if after and not contender.size_mb else name)
    start = {"init": contender.init, "calibration_samples": max(1, contender.windows)}
    changed = values | {"compress": values["compress"] | start | {"size_mb": contender.size_mb}}
    if home.name == name:
        shutil.rmtree(home, ignore_errors=True)
        protocol.branch(home, changed, _SHARED)
        shutil.copytree("data", home / "data")
        shutil.copy("revisions.yaml", home)
    if after and contender.size_mb:
        shutil.copytree(after / paths.SENSITIVITY, home / paths.SENSITIVITY)
    print(f"\n{contender.title}", flush=True)
    with (
        contextlib.chdir(home),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        scores = pool.submit(contenders.run, contender.method, test, test_windows).result()
    if after:
        scores["seconds"] += results[after]["measuring" if contender.size_mb else "seconds"]
    return scores


def _relative_speed(export: Path, other: Path) -> float:
    """Returns the median ratio of tokens per second in GenAI, with the two taking turns."""
    prompt, ratios = np.arange(100, 228)[None], []
    for _ in range(_TIMED_ROUNDS):
        ours, theirs = (runtime.timed(each, prompt, _TIMED_TOKENS, 2) for each in (export, other))
        ratios.append(theirs[-1][1] / ours[-1][1])
    return statistics.median(ratios)


def table(results: Results) -> str:
    rows = ["| Method | Windows | MB | KL | Top-1 | Perplexity | Minutes |", "|---" * 7 + "|"]
    for name, contender in CONTENDERS.items():
        if scores := results.get(name):
            rows.append(
                f"| {contender.title} | {contender.windows} | {scores['size_mb']:.1f} "
                f"| {scores['kl']:.4f} | {scores['top1']:.3f} | {scores['perplexity']:.2f} "
                f"| {scores['seconds'] / 60:.1f} |"
            )
    return "\n".join(rows)


def plot(results: Results, file: Path) -> None:
    """Draws KL against size: a line for each of our numbers of windows, and the peers' points."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    points = {name: (scores["size_mb"], scores["kl"]) for name, scores in results.items()}
    for name in filter(points.__contains__, _CHARTED_PEERS):
        axes.scatter(*points[name], color="dimgray")
        title = CONTENDERS[name].title.replace(" AWQ + scale estimation + GPTQ", ", its best")
        axes.annotate(title, points[name], (6, -3), textcoords="offset points", color="dimgray")
    for names, colour in [(("gptq-64", "gptq-64-95"), "#5b93e0"), (("gptq", "gptq-95"), "#123f85")]:
        if line := [points[name] for name in names if name in points]:
            axes.plot(*zip(*line, strict=True), marker="o", color=colour)
            title = f"Quantmill, {CONTENDERS[names[0]].windows} windows"
            axes.annotate(
                title, line[0], (-8, -3), textcoords="offset points", color=colour, ha="right"
            )
    axes.set(xlabel="Size, MB", ylabel="KL divergence (lower is better)")
    axes.margins(x=0.6)
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "quantmill"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None, "Format": None, "Type": None})


if __name__ == "__main__":
    failures.run(main)
