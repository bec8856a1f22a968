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
from stages.core.formats import settings as formats
from stages.core.formats.compressed_tensors import checkpoint as compressed_tensors
from stages.core.formats.format import Export
from stages.core.formats.gguf import FILE, writer
from stages.core.formats.openvino import exporter, ir, runtime
from stages.core.model import devices, loading, onednn
from stages.core.pipeline import artifacts, pins
from stages.core.pipeline.settings import Params
from stages.core.quant import artifact, footprint, schemes
from stages.core.quant.artifact import QuantizedModel

_TEST_WINDOW = 256
_PEERS = Path("out/peers")
COMPRESSED, EXPORT = paths.COMPRESSED / "openvino", paths.INITIAL_EXPORTS / "openvino"
Scores = dict[str, float]


def run_stages(*names: str) -> float:
    """Returns the seconds that they took, with Python's start and their imports."""
    start = time.perf_counter()
    for name in names:
        command = [sys.executable, "-m", *f"stages.{name}".split("@")]
        if subprocess.run(command, check=False).returncode:
            sys.exit(f"error: the {name} stage failed, as it says above.")
    return time.perf_counter() - start


def run(method: str, test_text: Path, test_windows: int) -> Scores:
    """Returns the scores, `size_mb` and `seconds`.

    `method` is the last stage to run, a format, a function of `peers`, or a type of llama.cpp.
    """
    p = params.load()
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    if method in ("compress", "finetune"):
        model, notes = _ours(method)
    elif method in ("openvino", "gguf", "compressed-tensors"):
        model, notes = _written(method, checkpoint, p)
    else:
        run_stages("resolve", "calibration")
        model, notes = peer(method, checkpoint, p)
    ours = partial(logits, model)
    if isinstance(model, Path):
        ours = partial(llama_cpp.logits, model, tokenization.load_tokenizer(checkpoint))
    original = loading.load(checkpoint)
    onednn.use(original)
    test = spread_windows(checkpoint, test_text, test_windows)
    scores = whole_logits.compare(ours, partial(logits, original), test)
    return notes | {"kl": scores.kl, "perplexity": scores.perplexity, "top1": scores.top1}


def _ours(stage: str) -> tuple[Any, Scores]:
    """Sensitivities that are there already, from another size, are not measured again."""
    if stage == "finetune":
        notes = {"seconds": run_stages("teacher", "finetune@openvino")}
    else:
        run_stages("resolve", "calibration")
        measuring = 0.0 if paths.SENSITIVITY.exists() else run_stages("sensitivity")
        notes = {"seconds": measuring + run_stages("compress@openvino"), "measuring": measuring}
        write_export()
    notes["size_mb"] = ir.size_bytes(EXPORT) / 1e6
    return in_memory.dequantized(tuned=stage == "finetune"), notes


def write_export() -> None:
    """Writes the untuned rounding to EXPORT, without the checks and scores of `score_initial`."""
    artifacts.clear(EXPORT)
    ir.write(EXPORT, paths.PREPARED / "openvino" / ir.TRACE, artifact.read(COMPRESSED))


def _written(name: str, checkpoint: Path, p: Params) -> tuple[Any, Scores]:
    """Writes the codes in out/compressed, and opens them in the format's own runtime."""
    codes = artifact.read(COMPRESSED)
    model: Any
    if name == "openvino":
        model, size = runtime.compiled(EXPORT, runtime.EXACT), ir.size_bytes(EXPORT)
    elif name == "gguf":
        model = as_gguf(checkpoint, codes)
        size = model.stat().st_size
    else:
        # The format holds its embeddings in float, so they get the values of their codes.
        tables = schemes.embeddings(loading.skeleton(loading.load_config(checkpoint)))
        for table in tables & codes.tensors.keys():
            codes.weights[table] = codes.tensors.pop(table).dequantize()
        settled = served.read(paths.PREFLIGHT, paths.MODEL_PIN)
        export = Export(formats.parse(name), paths.COMPRESSED_TENSORS, _PEERS, settled)
        artifacts.clear(export.folder)
        validation = examples.read(paths.TOKENS, "validation")
        compressed_tensors.write(export, p, codes, validation, devices.CPU.device)
        model = AutoModelForCausalLM.from_pretrained(paths.COMPRESSED_TENSORS, dtype=torch.float32)
        size = sum(file.stat().st_size for file in paths.COMPRESSED_TENSORS.glob("*.safetensors"))
    return model, {"seconds": 0.0, "size_mb": size / 1e6}


def peer(method: str, checkpoint: Path, p: Params) -> tuple[Any, Scores]:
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
    header = writer.header_of(served.read(paths.PREFLIGHT, paths.MODEL_PIN))
    writer.write_file(_PEERS / FILE, loading.load_mapped(checkpoint), codes, header)
    return _PEERS / FILE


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
