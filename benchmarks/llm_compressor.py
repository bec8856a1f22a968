"""Sets out/nvfp4a16, out/nvfp4 and out/fp8 beside llm-compressor's best recipe for each.

Run it in a pipeline folder after `dvc repro`. llm-compressor calibrates on that run's own tokens,
and its checkpoints are kept in out/peers for the next time. Transformers scores all alike, on the
built-in test text, and rounds the activations for the entries that do so.
"""

import argparse
import hashlib
import importlib.util
from contextlib import nullcontext
from functools import partial
from importlib import metadata
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from benchmarks import contenders, whole_logits
from stages.core import params, paths
from stages.core.data import examples
from stages.core.data.examples import Examples
from stages.core.errors import UserError
from stages.core.evaluation import kinds
from stages.core.model import loading
from stages.core.pipeline import artifacts, digests, failures, pins

# It calibrates on exact activations, so its NVFP4A16 has the weights of its NVFP4.
SCHEMES = {"nvfp4a16": "NVFP4", "nvfp4": "NVFP4", "fp8": "FP8_DYNAMIC"}
_PEERS = Path("out/peers")
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    entries = [entry for entry in params.load().export.entries() if entry.name in SCHEMES]
    if not entries:
        raise UserError(f"export.formats has none of {', '.join(SCHEMES)}. Run with some of them.")
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    is_installed = importlib.util.find_spec("llmcompressor") is not None
    original = partial(_logits, loading.load(checkpoint).to(_DEVICE))
    labels, texts = (
        artifacts.read_manifest(paths.KINDS)["kinds"],
        examples.read(paths.KINDS, kinds.PART),
    )

    def mean_kl(model: Any) -> float:
        scores = whole_logits.compare(partial(_logits, model), original, texts)
        return fmean(kinds.metrics(labels, texts, scores.kl_by_position)["kl_by_kind"].values())

    rows = ["| Mean KL | Quantmill | llm-compressor | Ratio |", "|---|---|---|---|"]
    for entry in entries:
        ours, peer = mean_kl(unpacked(entry.folder)), "not installed | "
        if is_installed:
            folder = _peer(checkpoint, SCHEMES[entry.name])
            theirs = mean_kl(unpacked(folder, weights_alone=entry.activations is None))
            peer = f"{theirs:.4f} | {ours / theirs:.2f}"
        rows.append(f"| `{entry.name}` | {ours:.4f} | {peer} |")
        print(rows[-1], flush=True)
    print("\n".join(rows))


def peer_folder(checkpoint: Path, scheme: str) -> Path:
    """Returns a name for llm-compressor's checkpoint, which follows all that decides it."""
    made_from = [digests.of(checkpoint), digests.of(paths.CALIBRATION), repr(_recipe(scheme))]
    digest = hashlib.sha256(repr([*made_from, metadata.version("llmcompressor")]).encode())
    return _PEERS / f"{scheme}-{digest.hexdigest()[:12]}"


def _peer(checkpoint: Path, scheme: str) -> Path:
    if not (folder := peer_folder(checkpoint, scheme)).exists():
        draft = folder.with_suffix(".draft")
        compress(checkpoint, examples.read(paths.CALIBRATION, "calibration"), scheme, draft)
        draft.rename(folder)
    return folder


def compress(checkpoint: Path, calibration: Examples, scheme: str, folder: Path) -> None:
    """Writes llm-compressor's checkpoint in its scheme of that name."""
    from llmcompressor import oneshot

    sequences = [torch.tensor(example.tokens).long()[None] for example in calibration]
    batches: Any = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in sequences]
    dtype = torch.float32 if _DEVICE == "cpu" else "auto"  # Many CPUs emulate bf16, slowly.
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
    # Its AWQ pins memory, which needs a GPU.
    unpinned = mock.patch.object(Tensor, "pin_memory", lambda tensor: tensor)
    with unpinned if _DEVICE == "cpu" else nullcontext():
        loader = torch.utils.data.DataLoader(batches, batch_size=None)
        oneshot(model=model, dataset=loader, recipe=_recipe(scheme))
    model.save_pretrained(folder, save_compressed=True)


def _recipe(name: str) -> list[Any]:
    """For NVFP4, AWQ and then GPTQ with a search of scales by importance. For FP8, GPTQ."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier

    scheme, first = preset_name_to_scheme(name, ["Linear"]), []
    if name == "NVFP4":
        scheme.weights.observer, first = "nvfp4_expanded_imatrix", [AWQModifier()]
    ignored = ["lm_head", r"re:.*\.(gate|router)$"]
    return [*first, GPTQModifier(config_groups={"group_0": scheme}, ignore=ignored)]


def unpacked(folder: Path, weights_alone: bool = False) -> Any:
    """Returns a checkpoint in Transformers, in fp32. The library unpacks NVFP4 only to bf16."""
    at_once = CompressedTensorsConfig(dequantize=True)
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=at_once
    )
    for layer in model.modules() if weights_alone else ():
        if scheme := getattr(layer, "quantization_scheme", None):
            scheme.input_activations = None
    return torch.nn.Module.to(model, _DEVICE, torch.float32)


@torch.no_grad()
def _logits(model: Any, tokens: Tensor) -> Tensor:
    with torch.compiler.set_stance("force_eager"):  # The library would compile for each shape.
        return contenders.logits(model, tokens)


if __name__ == "__main__":
    failures.run(main)
