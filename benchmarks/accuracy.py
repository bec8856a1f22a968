"""Accuracy against time: Quantmill and its peers, on the `benchmark` preset and the same tokens.

Results add up in the work folder, so `--only` can run a few contenders at a time.
"""

import argparse
import contextlib
import importlib.util
import json
import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from benchmarks import contenders
from stages.core import errors, params

ROOT = Path(__file__).resolve().parents[1]
Results = dict[str, dict[str, float]]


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
    options = _options()
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copytree(ROOT / "data", folder / "data", dirs_exist_ok=True)
    shutil.copyfile(ROOT / "revisions.yaml", folder / "revisions.yaml")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))

    values = yaml.safe_load(options.preset.read_text(encoding="utf-8"))
    values["data"]["source"] = str(options.train.resolve())
    if options.model:
        local = Path(options.model)
        values["model"] = str(local.resolve()) if local.exists() else options.model
    test = options.test.resolve()
    protocol = [values["model"], values["data"], str(test), options.test_windows]

    with contextlib.chdir(folder):
        results = _earlier_results(protocol)
        params.PARAMS_FILE.write_text(yaml.safe_dump(values))
        if options.only and not results:  # Earlier results were made from the same tokens.
            contenders.run_stages(
                "resolve", "preflight", "corpus", "tokenize", "rotate", "selection"
            )
        for name in options.only:
            results[name] = _measure(name, values, results, test, options.test_windows)
            Path("results.json").write_text(json.dumps({"protocol": protocol, "results": results}))
    print(f"\n{values['model']}\n\n{table(results)}")
    plot(results, folder / "accuracy.svg")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, required=True, help="text to calibrate and tune on")
    parser.add_argument("--test", type=Path, required=True, help="other text, to score on")
    parser.add_argument("--test-windows", type=int, default=16)
    parser.add_argument("--model", help="instead of the preset's")
    parser.add_argument("--preset", type=Path, default=ROOT / "presets/benchmark.yaml")
    parser.add_argument("--only", nargs="*", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--folder", type=Path, default=ROOT / "out/benchmark")
    options = parser.parse_args()
    for file in (options.train, options.test, options.preset):
        if not file.is_file():
            parser.error(f"{file} is not a file")
    for package in ["matplotlib", *["auto_round"] * ("auto-round" in options.only)]:
        if not importlib.util.find_spec(package):
            parser.error(f"{package} is not installed. Run `make peers`.")
    options.only = [name for name in CONTENDERS if name in options.only]
    return options


def _earlier_results(protocol: list[Any]) -> Results:
    if not Path("results.json").exists():
        return {}
    earlier = json.loads(Path("results.json").read_text())
    if earlier["protocol"] != protocol:
        raise errors.UserError(
            f"{Path.cwd()} holds results for another model or other data. Name another --folder."
        )
    return dict(earlier["results"])


def _measure(
    name: str, values: dict[str, Any], results: Results, test: Path, test_windows: int
) -> dict[str, float]:
    """In a folder and a process of its own."""
    contender = CONTENDERS[name]
    if contender.after and contender.after not in results:
        raise errors.UserError(f"{name} starts from {contender.after}. Add that to --only.")
    home = Path(contender.after or name)
    for shared in ("pins", "tokens", "rotation", "selection"):
        shutil.copytree(f"out/{shared}", home / "out" / shared, dirs_exist_ok=True)
    start = {"init": contender.init, "calibration_samples": max(1, contender.windows)}
    own = values | {"compress": values["compress"] | start}
    (home / params.PARAMS_FILE).write_text(yaml.safe_dump(own))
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
    errors.run(main)
