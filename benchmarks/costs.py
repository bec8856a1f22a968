"""Counts what rounding one block of real shapes would ask of a GPU, on an emulated one.

The block gets as many batches as a real run has, but short ones, and large products are skipped.
Neither changes a count. Bytes of activations would be larger by as much as the batches are longer.
"""

import argparse
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from benchmarks import in_memory
from stages.core.data import builtin_texts, examples, sizes
from stages.core.model import loading, spilling
from stages.core.pipeline import failures
from stages.core.quant import footprint
from stages.core.quant.gptq import ldlq, sequential
from stages.core.quant.gptq.block_runner import BlockRunner
from stages.core.quant.settings import Compress
from tests import emulated_gpu

Costs = Any  # a Counter, of numbers and of seconds
_ATTENTION = {"num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 8192}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama-3.1-8B": (
        "llama",
        _ATTENTION | {"hidden_size": 4096, "intermediate_size": 14_336, "num_key_value_heads": 8},
    ),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        _ATTENTION
        | {"hidden_size": 2048, "moe_intermediate_size": 768, "num_key_value_heads": 4}
        | {"num_experts": 128, "num_experts_per_tok": 8},
    ),
}
_VOCABULARY, _LENGTH = 64, 8
_ROWS = {
    "rounding": "Launches in the rounding",
    "launches": "Launches in all",
    "waits": "Waits of the host",
    "uploaded": "Bytes from the host",
    "downloaded": "Bytes to the host",
    "activations": "Bytes of activations written to disk",
    "host_seconds": "Core-seconds of tensor work on the host",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=MODELS, default=list(MODELS))
    results = {name: count(*MODELS[name]) for name in parser.parse_args().only}
    print(f"| One block of | {' | '.join(results)} |\n|---{'|---' * len(results)}|")
    for key, title in _ROWS.items():
        cells = (f"{counted[key]:,.{int('seconds' in key)}f}" for counted in results.values())
        print(f"| {title} | {' | '.join(cells)} |")


def count(kind: str, shape: dict[str, Any]) -> Costs:
    """Returns the costs of the first of two blocks, which hands its outputs on."""
    config = transformers.AutoConfig.for_model(
        kind, **shape, vocab_size=_VOCABULARY, num_hidden_layers=2
    )
    batches = max(2, sizes.of(config).calibration // footprint.GPTQ_TOKENS_AT_ONCE["cuda"])
    rows = np.random.default_rng(0).integers(_VOCABULARY, size=(batches, _LENGTH)).tolist()
    data = examples.join(map(builtin_texts.scored_whole, rows))
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(checkpoint := Path(name, "model"))
        del model
        patch.setitem(footprint.GPTQ_TOKENS_AT_ONCE, "cuda", _LENGTH)
        patch.setattr(spilling, "SAVE_SECONDS", float("inf"))  # The emulation is the slow one.
        with emulated_gpu.emulated(patch, skips_products=True) as gpu:
            return _counted(
                patch, gpu.costs, Path(name), partial(loading.load_mapped, checkpoint), data
            )


class _EnoughError(Exception):
    """Stops the rounding at the second block."""


def _counted(
    patch: pytest.MonkeyPatch,
    costs: Costs,
    work: Path,
    load: Callable[[], transformers.PreTrainedModel],
    data: examples.Examples,
) -> Costs:
    marks: list[Costs] = []
    round_layers, runner, save = ldlq.round_layers, BlockRunner, save_file

    def rounding(*given: Any) -> Any:
        before = costs["launches"]
        rounded = round_layers(*given)
        costs["rounding"] += costs["launches"] - before
        return rounded

    def starting(*given: Any) -> Any:  # Each block starts two.
        marks.append(costs.copy())
        if len(marks) > 2:
            raise _EnoughError
        return runner(*given)

    def saving(tensors: dict[str, torch.Tensor], file: Path) -> None:
        costs["activations"] += sum(part.nbytes for part in tensors.values() if part.ndim == 3)
        save(tensors, file)

    patch.setattr(ldlq, "round_layers", rounding)
    patch.setattr(sequential, "BlockRunner", starting)
    patch.setattr(spilling, "save_file", saving)
    with suppress(_EnoughError):
        in_memory.compress_in(work, load, data, Compress(), emulated_gpu.GPU)
    block = marks[2] - marks[0]
    # The host also serves both blocks' probes and sensitivities, and the first one's rounding.
    block["host_seconds"] += marks[0]["host_seconds"] / 2
    return block


if __name__ == "__main__":
    failures.run(main)
