"""Exports a student, and proves that the export is that student."""

import gc
import math
from pathlib import Path

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from stages.core import artifacts, batches, encoding, ir, models, student
from stages.core.compressed import Compressed, apply_weights
from stages.core.errors import UserError
from stages.core.examples import Examples

# The IR's scales are fp16, which alone gives about a tenth of this.
_TOLERANCE = 0.01
_CHECKED_TOKENS = 256


def export(folder: Path, checkpoint: Path, compressed: Compressed, examples: Examples) -> None:
    tokens = batches.collate(examples, [0], models.CPU.device).tokens[:, :_CHECKED_TOKENS]
    expected = _student_logits(checkpoint, compressed, tokens)
    tokenizer = encoding.load_tokenizer(checkpoint)
    half = not compressed.layouts
    ir.write(folder, student.packed(models.load(checkpoint), compressed), tokenizer, half)
    gc.collect()  # NNCF's hooks hold the torch model in a cycle.

    advice = "Install the packages in requirements.txt, or choose another architecture."
    weights = sum(math.prod(one.shape) for one in compressed.layouts.values() if one.bits == 4)
    if (stored := ir.four_bit_elements(folder)) < weights:
        raise UserError(
            f"the export has only {stored:,} of {weights:,} weights in 4 bits. {advice}"
        )
    error = models.relative_error(ir.logits(ir.load(folder, ir.EXACT), tokens), expected)
    if not error <= _TOLERANCE:
        raise UserError(
            f"the export's logits disagree with the torch student's: the relative error is "
            f"{error:.3g}, and {_TOLERANCE} is allowed. {advice}"
        )
    artifacts.write_manifest(folder, four_bit_weights=weights)
    print(f"{folder}: {ir.size_bytes(folder) / 1e6:.1f} MB; logits match torch within {error:.1e}")


def save_float(folder: Path, checkpoint: Path, compressed: Compressed) -> None:
    """An ordinary Hugging Face checkpoint, in fp32 so that no small update rounds away."""
    model = models.load_as_saved(checkpoint, torch.float32)
    transposed = {f"{n}.weight" for n, layer in model.named_modules() if isinstance(layer, Conv1D)}
    weights = {n: w.T if n in transposed else w for n, w in compressed.weights.items()}
    apply_weights(model, {name: weight.float().contiguous() for name, weight in weights.items()})
    model.save_pretrained(folder)
    encoding.load_tokenizer(checkpoint).save_pretrained(folder)
    artifacts.write_manifest(folder, enabled=True)


@torch.no_grad()
def _student_logits(checkpoint: Path, compressed: Compressed, tokens: Tensor) -> Tensor:
    model = student.Student(models.load(checkpoint), compressed).model
    # A float export stores fp16. What that costs is for the evaluation to show: it is no fault.
    for weight in () if compressed.layouts else model.parameters():
        weight.copy_(weight.half())
    return torch.as_tensor(model(input_ids=tokens, use_cache=False).logits[0])
