"""Runs the programs of llama.cpp, which must be on the PATH."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from stages.core.errors import UserError


def is_installed() -> bool:
    return bool(shutil.which("llama-server"))


def run(program: str, *arguments: object) -> str:
    """Returns what `llama-PROGRAM` prints."""
    if not is_installed():
        raise UserError("llama.cpp is not on the PATH. Install it, for instance from conda-forge.")
    command = [f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        raise UserError(f"{command[0]} failed:\n{done.stderr.decode(errors='replace')[-2000:]}")
    return done.stdout.decode(errors="replace")


def tokens_and_logits(model: Path, text: str) -> tuple[list[int], Tensor]:
    """Returns llama.cpp's tokens for the text, and its logits: [length, vocabulary]."""
    with tempfile.TemporaryDirectory() as folder:
        prompt, result = Path(folder, "prompt.txt"), Path(folder, "result.gguf")
        prompt.write_text(text + "\n", encoding="utf-8")  # It drops one newline at the end.
        run("results", "-m", model, "-f", prompt, "--no-escape", "-c", 512, "-o", result)
        stored = {part.name: torch.tensor(part.data) for part in gguf.GGUFReader(result).tensors}
    tokens = stored["tokens"].flatten().tolist()
    return tokens, stored["logits"].view(len(tokens), -1)


def aligned(tokenizer: PreTrainedTokenizerBase, text: str, vocabulary: int) -> str:
    """Cuts the text until its logits are a multiple of four numbers.

    `llama-results` leaves no room for padding, and with an odd vocabulary aborts on other lengths.
    """
    while len(tokenizer.encode(text)) * vocabulary % 4 and text:
        text = text[:-1]
    return text


def logits(model: Path, tokenizer: PreTrainedTokenizerBase, tokens: Tensor) -> Tensor:
    """Returns the logits for `tokens`, [1, length], once llama.cpp has found the same ones."""
    made, values = tokens_and_logits(model, tokenizer.decode(tokens[0]))
    if made != tokens[0].tolist():
        raise UserError("llama.cpp tokenizes a test window otherwise than Transformers does.")
    return values


def importance(source: Path, text: str, length: int) -> Path:
    """Returns the importance matrix of a float file, on the text in windows of that length."""
    calibration, matrix = source.with_name("calibration.txt"), source.with_name("imatrix.gguf")
    calibration.write_text(text, encoding="utf-8")
    options = "--no-ppl", "--parse-special"
    run("imatrix", "-m", source, "-f", calibration, "-c", length, *options, "-o", matrix)
    return matrix


def quantize(source: Path, matrix: Path, kind: str) -> Path:
    """Returns llama.cpp's own quantization of a float file."""
    run("quantize", "--imatrix", matrix, source, target := source.with_name(f"{kind}.gguf"), kind)
    return target


def tokens_per_second(model: Path) -> float:
    """Returns how fast `llama-bench` generates from the file."""
    (timing,) = json.loads(run("bench", "-m", model, "-p", 0, "-n", 32, "-r", 2, "-o", "json"))
    return float(timing["avg_ts"])
