"""Exports a student, and proves that the export is that student."""

import gc
import math
from pathlib import Path

import torch
from torch import Tensor

from stages.core.base import artifacts
from stages.core.base.errors import UserError, UserText
from stages.core.data import batches, tokenization
from stages.core.data.examples import Examples
from stages.core.export import openvino_ir, openvino_runtime
from stages.core.model import devices, forward, loading
from stages.core.quant import artifact
from stages.core.quant.artifact import Compressed

# The IR's scales are fp16, which alone gives about a tenth of this.
_TOLERANCE = 0.01
_CHECKED_TOKENS = 256


def export(folder: Path, checkpoint: Path, compressed: Compressed, examples: Examples) -> None:
    tokens = batches.collate(examples, [0], devices.CPU.device).tokens[:, :_CHECKED_TOKENS]
    expected = _student_logits(checkpoint, compressed, tokens)
    tokenizer = tokenization.load_tokenizer(checkpoint)
    half = not compressed.layouts
    openvino_ir.write(
        folder, openvino_ir.packed(loading.load(checkpoint), compressed), tokenizer, half
    )
    gc.collect()  # NNCF's hooks hold the torch model in a cycle.

    advice: UserText = "Install the packages in requirements.txt, or choose another architecture."
    weights = sum(math.prod(one.shape) for one in compressed.layouts.values() if one.bits == 4)
    if (stored := openvino_ir.four_bit_elements(folder)) < weights:
        raise UserError(
            f"the export has only {stored:,} of {weights:,} weights in 4 bits. {advice}"
        )
    error = forward.relative_error(
        openvino_runtime.logits(openvino_runtime.load(folder, openvino_runtime.EXACT), tokens),
        expected,
    )
    if not error <= _TOLERANCE:
        raise UserError(
            f"the export's logits disagree with the torch student's: the relative error is "
            f"{error:.3g}, and {_TOLERANCE} is allowed. {advice}"
        )
    artifacts.write_manifest(folder, four_bit_weights=weights)
    size = openvino_ir.size_bytes(folder) / 1e6
    print(f"{folder}: {size:.1f} MB; logits match torch within {error:.1e}")


@torch.no_grad()
def _student_logits(checkpoint: Path, compressed: Compressed, tokens: Tensor) -> Tensor:
    model = artifact.dequantize_into(loading.load(checkpoint), compressed)
    # A float export stores fp16. What that costs is for the evaluation to show: it is no fault.
    for weight in () if compressed.layouts else model.parameters():
        weight.copy_(weight.half())
    return torch.as_tensor(model(input_ids=tokens, use_cache=False).logits[0])
