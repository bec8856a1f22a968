"""Sets each file in out/gguf beside what `llama-quantize` makes under the same name.

Run it in a pipeline folder after `dvc repro`. llama.cpp's importance matrix is of that
run's own calibration text. llama.cpp runs both files, on the short built-in test texts.
Where tuning has kept a state, it also runs the file from before that.
"""

import argparse
import json
from collections import defaultdict
from itertools import chain
from pathlib import Path
from statistics import fmean, median

import torch

from benchmarks import contenders, llama_cpp
from stages.core import params, paths
from stages.core.data import examples, served
from stages.core.evaluation import kinds
from stages.core.formats.gguf import FILE
from stages.core.model import loading, onednn
from stages.core.pipeline import artifacts, failures, pins
from stages.core.pipeline.settings import Params
from stages.core.quant.artifact import QuantizedModel

# By model, type and maker: MB, KL, speed, and the KL before tuning.
Results = dict[str, dict[str, dict[str, list[float]]]]
_MAKERS = {"Quantmill": "#123f85", "llama.cpp": "dimgray"}
_PIECES_OF_A_KIND, _TIMED_ROUNDS, _CONTEXT = 2, 3, 384


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("out/ladder.json"), help="is added to")
    results = parser.parse_args().results
    measured: Results = json.loads(results.read_bytes()) if results.exists() else {}
    measured[Path(pins.read(paths.MODEL_PIN).name).name] = measure()
    artifacts.write_json(results, measured)
    print(table(measured))
    plot(measured, results.with_suffix(".svg"))


def measure() -> dict[str, dict[str, list[float]]]:
    model = served.read(paths.PREFLIGHT, paths.MODEL_PIN)
    checkpoint, tokenizer = model.checkpoint, model.tokenizer()
    calibration = examples.read(paths.CALIBRATION, "calibration")
    source = contenders.as_gguf(checkpoint, QuantizedModel())
    length = max(len(example.tokens) for example in calibration)
    matrix = llama_cpp.importance(source, tokenizer.decode(calibration.tokens.tolist()), length)
    names = sorted(file.stem for file in paths.GGUF.glob("[IQ]*.gguf"))
    pairs = {n: [paths.GGUF / f"{n}.gguf", llama_cpp.quantize(source, matrix, n)] for n in names}
    untuned = {
        paths.GGUF / entry.renamed[FILE]: paths.INITIAL_EXPORTS / entry.name / FILE
        for entry in params.load_all(Params).export.entries()
        if entry.variant in pairs and artifacts.read_manifest(paths.TUNED / entry.name)["epoch"]
    }
    kl = _mean_kl(model, [*chain(*pairs.values()), *untuned.values()])
    measured = {}
    for name, pair in pairs.items():
        rounds = [list(map(llama_cpp.tokens_per_second, pair)) for _ in range(_TIMED_ROUNDS)]
        measured[name] = {
            maker: [
                file.stat().st_size / 1e6,
                kl[file],
                median(speeds),
                kl[untuned.get(file, file)],
            ]
            for maker, file, speeds in zip(_MAKERS, pair, zip(*rounds, strict=True), strict=True)
        }
    return measured


@torch.no_grad()
def _mean_kl(model: served.Served, files: list[Path]) -> dict[Path, float]:
    """Returns the mean over the kinds. The original reads whatever tokens llama.cpp has made."""
    onednn.use(original := loading.load(model.checkpoint))
    tokenizer, texts = model.tokenizer(), defaultdict(list)
    vocabulary = len(original.get_output_embeddings().weight)
    labels = artifacts.read_manifest(paths.KINDS)["kinds"]
    for kind, piece in zip(labels, examples.read(paths.KINDS, kinds.PART), strict=True):
        text = tokenizer.decode(piece.tokens[-_CONTEXT:].tolist(), True)
        texts[kind].append(llama_cpp.aligned(tokenizer, text, vocabulary))
    by_kind = defaultdict(list)
    for kind in texts.keys() - {"long"}:
        by_position: dict[Path, list[float]] = defaultdict(list)
        for text in texts[kind][:_PIECES_OF_A_KIND]:
            log_p = None
            for file in files:
                tokens, logits = llama_cpp.tokens_and_logits(file, text)
                if log_p is None:
                    log_p = contenders.logits(original, torch.tensor([tokens])).log_softmax(-1)
                by_position[file] += (
                    (log_p.exp() * (log_p - logits.log_softmax(-1))).sum(1).tolist()
                )
        for file in files:
            by_kind[file].append(fmean(by_position[file]))
    return {file: fmean(means) for file, means in by_kind.items()}


def table(results: Results) -> str:
    rows = [
        "| Model | Type | MB | Theirs | KL untuned | KL | Theirs | KL ÷ theirs | Speed ÷ theirs |",
        "|---" * 9 + "|",
    ]
    for model, types in results.items():
        for name, makers in types.items():
            (size, kl, speed, untuned), (their_size, their_kl, their_speed, _) = makers.values()
            rows.append(
                f"| {model} | {name} | {size:.1f} | {their_size:.1f} | {untuned:.4f} | {kl:.4f} "
                f"| {their_kl:.4f} | {kl / their_kl:.2f} | {speed / their_speed:.2f} |"
            )
    return "\n".join(rows)


def plot(results: Results, file: Path) -> None:
    """Draws both ladders, for each model."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.4 * len(results), 3.4), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (model, types) in zip(panels, results.items(), strict=True):
        for maker, colour in _MAKERS.items():
            points = {name: tuple(makers[maker][:2]) for name, makers in types.items()}
            axes.plot(*zip(*sorted(points.values()), strict=True), "o-", color=colour, label=maker)
        for name, point in points.items():
            axes.annotate(name, point, (4, 4), textcoords="offset points", color="dimgray")
        axes.set(title=model, xlabel="Size, MB", ylabel="Mean KL (lower is better)")
        axes.margins(x=0.2, y=0.15)
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "quantmill"}):
        figure.savefig(file, metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))


if __name__ == "__main__":
    failures.run(main)
