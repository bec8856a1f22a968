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
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from benchmarks import in_memory, llama_cpp, peers, whole_logits
from stages.core import params, paths
from stages.core.data import builtin_texts, examples, served, tokenization
from stages.core.formats.compressed_tensors import writer
from stages.core.formats.gguf import file
from stages.core.formats.openvino import exporter, ir, runtime
from stages.core.model import loading, onednn
from stages.core.pipeline import artifacts, pins
from stages.core.pipeline.settings import Params
from stages.core.quant import artifact, footprint, schemes
from stages.core.quant.artifact import QuantizedModel

_TEST_WINDOW = 256
_PEERS = Path("out/peers")
Found = dict[str, float]


def run_stages(*names: str) -> float:
    """Returns the seconds that they took, with Python's start and their imports."""
    start = time.perf_counter()
    for name in names:
        if subprocess.run([sys.executable, "-m", f"stages.{name}"], check=False).returncode:
            sys.exit(f"error: the {name} stage failed, as it says above.")
    return time.perf_counter() - start


def run(method: str, test_text: Path, test_windows: int) -> Found:
    """Returns the scores, `size_mb` and `seconds`.

    `method` is the last stage to run, a format, a function of `peers`, or a type of llama.cpp.
    """
    p = params.load()
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    if method in ("compress", "finetune"):
        model, notes = _ours(method)
    elif method in ("openvino", "gguf", "compressed-tensors"):
        model, notes = _written(method, checkpoint)
    else:
        run_stages("resolve", "calibration")
        model, notes = peer(method, checkpoint, p)
    ours = partial(logits, model)
    if isinstance(model, Path):
        ours = partial(llama_cpp.logits, model, tokenization.load_tokenizer(checkpoint))
    original = loading.load(checkpoint)
    onednn.use(original)
    test = spread_windows(checkpoint, test_text, test_windows)
    found = whole_logits.compare(ours, partial(logits, original), test)
    return notes | {"kl": found.kl, "perplexity": found.perplexity, "top1": found.top1}


def _ours(stage: str) -> tuple[Any, Found]:
    """Sensitivities that are there already, from another size, are not measured again."""
    if stage == "finetune":
        notes = {"seconds": run_stages("teacher", "finetune")}
    else:
        run_stages("resolve", "calibration", "sizes")
        measuring = 0.0 if paths.SENSITIVITY.exists() else run_stages("sensitivity")
        notes = {"seconds": measuring + run_stages("plan", "compress"), "measuring": measuring}
        ir.write(paths.INITIAL_MODEL, paths.ORIGINAL_MODEL, artifact.read(paths.COMPRESSED))
    notes["size_mb"] = ir.size_bytes(paths.INITIAL_MODEL) / 1e6
    return in_memory.dequantized(tuned=stage == "finetune"), notes


def _written(name: str, checkpoint: Path) -> tuple[Any, Found]:
    """Writes the codes in out/compressed, and opens them in the format's own runtime."""
    codes, like = artifact.read(paths.COMPRESSED), paths.INITIAL_MODEL
    if name == "openvino":
        model, size = (
            runtime.load(like, runtime.EXACT),
            ir.size_bytes(like),
        )
    elif name == "gguf":
        model = as_gguf(checkpoint, codes)
        size = model.stat().st_size
    else:
        writer.write(
            paths.COMPRESSED_TENSORS,
            checkpoint,
            codes,
            served.exported_tokenizer(),
            served.generation(),
        )
        model = AutoModelForCausalLM.from_pretrained(paths.COMPRESSED_TENSORS, dtype=torch.float32)
        size = sum(one.stat().st_size for one in paths.COMPRESSED_TENSORS.glob("*.safetensors"))
    return model, {"seconds": 0.0, "size_mb": size / 1e6}


def peer(method: str, checkpoint: Path, p: Params) -> tuple[Any, Found]:
    """Returns a peer's model, made from the tokens in out/calibration, in windows of one length."""
    tokenizer = tokenization.load_tokenizer(checkpoint)
    calibration = examples.read(paths.CALIBRATION, "calibration")
    length = max(len(example.tokens) for example in calibration)
    tokens = torch.tensor(calibration.tokens, dtype=torch.int64)
    windows = tokens[: len(tokens) // length * length].view(-1, length)
    source = checkpoint
    if method == "nncf_on_ir":
        exporter.write(source := _PEERS / "float", loading.load(checkpoint), tokenizer)
    elif not hasattr(peers, method):
        source = as_gguf(checkpoint, QuantizedModel())
    start = time.perf_counter()
    if hasattr(peers, method):
        model, size = getattr(peers, method)(source, windows, p), _size_as_ours(checkpoint, p)
    else:
        matrix = llama_cpp.importance(source, tokenizer.decode(windows.flatten()), length)
        model = llama_cpp.quantize(source, matrix, method)
        size = model.stat().st_size
    return model, {"seconds": time.perf_counter() - start, "size_mb": size / 1e6}


def as_gguf(checkpoint: Path, codes: QuantizedModel) -> Path:
    """Returns a file for llama.cpp with these codes, in a folder that it has emptied."""
    artifacts.clear(_PEERS)
    header = file.Header("benchmark", served.exported_tokenizer(), served.generation())
    file.write(_PEERS / file.FIRST, loading.load_mapped(checkpoint), codes, header)
    return _PEERS / file.FIRST


def _size_as_ours(checkpoint: Path, p: Params) -> int:
    """Counts the embeddings as 8 bits, even for a peer that leaves them in float."""
    model = loading.skeleton(loading.load_config(checkpoint))
    chosen = schemes.assign(model, p.compress)
    return sum(
        footprint.exported_bytes(w.shape, chosen.get(n)) for n, w in model.named_parameters()
    )


def logits(model: Any, tokens: Tensor) -> Tensor:
    if not isinstance(model, PreTrainedModel):
        return runtime.logits(model, tokens)
    output: Tensor = model(input_ids=tokens.to(model.device), use_cache=False).logits
    return output[0].cpu()


def spread_windows(checkpoint: Path, text: Path, count: int) -> examples.Examples:
    tokens = tokenization.encode_text(
        tokenization.load_tokenizer(checkpoint), text.read_text("utf-8")
    )
    whole = len(tokens) // _TEST_WINDOW
    windows = np.array(tokens[: whole * _TEST_WINDOW], np.int32).reshape(whole, _TEST_WINDOW)
    chosen = windows[:: max(1, whole // count)][:count]
    return examples.join(map(builtin_texts.scored_whole, chosen.tolist()))
