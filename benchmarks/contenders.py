"""Runs one contender of the accuracy benchmark in the current folder, and scores it.

The folder holds a params.yaml and the tokens. `benchmarks.accuracy` sets it up.
"""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from benchmarks import in_memory, peers
from stages.core.base import paths, pins
from stages.core.data import batches, examples, tokenization
from stages.core.export import openvino_ir, openvino_runtime
from stages.core.model import devices, loading
from stages.core.runner import params
from stages.core.scoring import fidelity

_TEST_WINDOW = 256


def run_stages(*names: str) -> float:
    """Returns the seconds that they took, with Python's start and their imports."""
    start = time.perf_counter()
    for name in names:
        if subprocess.run([sys.executable, "-m", f"stages.{name}"], check=False).returncode:
            sys.exit(f"error: the {name} stage failed, as it says above.")
    return time.perf_counter() - start


def run(method: str, test_text: Path, test_windows: int) -> dict[str, float]:
    """`method` is a function of `peers`, or the last stage to run."""
    p = params.load()
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    if method in ("compress", "finetune"):
        seconds = run_stages(*(["compress"] if method == "compress" else ["teacher", "finetune"]))
        model: Any = in_memory.dequantized(tuned=method == "finetune")
    else:
        source = checkpoint
        if method == "nncf_on_ir":
            source = Path("out/float_model")
            openvino_ir.write(
                source, loading.load(checkpoint), tokenization.load_tokenizer(checkpoint)
            )
        train = examples.read(paths.TOKENS, "train")
        chosen = range(min(p.compress.calibration_samples, len(train)))
        windows = batches.collate(train, chosen, devices.CPU.device).tokens
        start = time.perf_counter()
        model = getattr(peers, method)(source, windows, p)
        seconds = time.perf_counter() - start

    test = spread_windows(checkpoint, test_text, test_windows)
    found = fidelity.compare(
        partial(logits, model), partial(logits, loading.load(checkpoint)), test
    )
    return {"seconds": seconds, "kl": found.kl, "perplexity": found.perplexity, "top1": found.top1}


def logits(model: Any, tokens: Tensor) -> Tensor:
    if not isinstance(model, PreTrainedModel):
        return openvino_runtime.logits(model, tokens)
    output: Tensor = model(input_ids=tokens.to(model.device), use_cache=False).logits
    return output[0].cpu()


def spread_windows(checkpoint: Path, text: Path, count: int) -> examples.Examples:
    tokens = tokenization.encode_text(
        tokenization.load_tokenizer(checkpoint), text.read_text("utf-8")
    )
    whole = len(tokens) // _TEST_WINDOW
    windows = np.array(tokens[: whole * _TEST_WINDOW], np.int32).reshape(whole, _TEST_WINDOW)
    chosen = windows[:: max(1, whole // count)][:count]
    return examples.join(examples.Example(row, np.ones(len(row), bool)) for row in chosen)
