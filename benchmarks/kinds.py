"""Sets the export in out/model beside its peers, on each kind of the built-in test text.

Run it in a pipeline folder after `dvc repro`. Each peer calibrates on that run's own tokens, and
all are scored by their weights alone, with exact activations.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks import contenders, whole_logits
from stages.core import params, paths
from stages.core.data import examples
from stages.core.evaluation import kinds
from stages.core.formats.openvino import ir, runtime
from stages.core.model import loading
from stages.core.pipeline import artifacts, failures, pins

PEERS = ("Q4_0", "IQ4_NL", "Q4_K_M", "nncf_on_ir", "auto_round")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=PEERS, default=PEERS)
    chosen, p = parser.parse_args().only, params.load()
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    original = partial(contenders.logits, loading.load(checkpoint))

    def scored(model: Any, size_mb: float) -> dict[str, float]:
        if isinstance(model, Path):  # Transformers unpacks a GGUF file's weights.
            model = AutoModelForCausalLM.from_pretrained(
                model.parent, gguf_file=model.name, dtype=torch.float32
            )
        labels = artifacts.read_manifest(paths.KINDS)["kinds"]
        texts = examples.read(paths.KINDS, kinds.PART)
        scores = whole_logits.compare(partial(contenders.logits, model), original, texts)
        by_kind = kinds.metrics(labels, texts, scores.kl_by_position)["kl_by_kind"]
        summary = {"Mean": fmean(by_kind.values()), "Worst": max(by_kind.values())}
        return {"MB": size_mb, **summary, **by_kind}

    ours = runtime.compiled(paths.MODEL, runtime.EXACT)
    results = {"Quantmill": scored(ours, ir.size_bytes(paths.MODEL) / 1e6)}
    for name in chosen:
        model, notes = contenders.peer(name, checkpoint, p)
        results[name] = scored(model, notes["size_mb"])
        print(f"{name}: a mean KL of {results[name]['Mean']:.4f}", flush=True)
    print(table(results))


def table(results: dict[str, dict[str, float]]) -> str:
    rows = [["", *results], ["---"] * (1 + len(results))]
    for key in next(iter(results.values())):
        form = ".1f" if key == "MB" else ".3f"
        rows.append([key, *(format(scores[key], form) for scores in results.values())])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    failures.run(main)
