"""Exports a quantized model, and proves that the export is that model."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from stages.core.data import batches, tokenization
from stages.core.data.examples import Examples
from stages.core.data.settings import Chat
from stages.core.errors import UserError
from stages.core.formats.openvino import genai_check, ir, runtime, token_check
from stages.core.formats.settings import Export
from stages.core.model import devices, forward, loading, streaming
from stages.core.pipeline import artifacts
from stages.core.quant.artifact import QuantizedModel

_TOLERANCE = 0.01
_CHECKED_TOKENS = 256


def export(
    folder: Path,
    traced: Path,
    checkpoint: Path,
    model: QuantizedModel,
    examples: Examples,
    chat: Chat | None = None,
    allowed_mismatch: float = Export().max_token_mismatch,
) -> None:
    """Writes the `traced` graph with the weights of `model`, and checks it.

    It must give torch's logits on the first example, and behave as torch does in GenAI.
    """
    ir.write(folder, traced, model)
    advice = "Install the packages in requirements.txt, or choose another architecture."
    weights = sum(w.shape.numel() for w in model.tensors.values() if w.scheme.bits == 4)
    if (stored := ir.four_bit_elements(folder)) < weights:
        raise UserError(
            f"the export has only {stored:,} of {weights:,} weights in 4 bits. {advice}"
        )

    tokens = batches.collate(examples, [0], devices.CPU.device).tokens[:, :_CHECKED_TOKENS]
    found = runtime.exact_logits(folder, tokens)
    in_torch = torch_logits(checkpoint, model)
    if not (expected := in_torch(tokens)).isfinite().all():
        raise UserError(
            "the model's logits are not finite, in torch as well, so a weight has overflowed. "
            "If it was tuned, lower lr."
        )
    error = forward.relative_error(found, expected)
    del found, expected
    if not error <= _TOLERANCE:
        raise UserError(
            f"the export's logits disagree with the torch student's: the relative error is "
            f"{error:.3g}, and {_TOLERANCE} is allowed. {advice}"
        )
    tokenizer = tokenization.load_tokenizer(checkpoint)
    rows = (example.tokens.tolist() for example in examples)
    token_check.require_same(folder, tokenizer, map(tokenizer.decode, rows), allowed_mismatch)
    notes = genai_check.check(folder, checkpoint, chat or Chat(), in_torch)
    if ir.is_multimodal(folder):
        notes["tower_bytes"] = ir.tower_bytes(folder)
    artifacts.write_manifest(folder, four_bit_weights=weights, **notes)
    size = ir.size_bytes(folder) / 1e6
    print(f"{folder}: {size:.1f} MB; logits match torch within {error:.1e}")


def torch_logits(checkpoint: Path, quantized: QuantizedModel) -> Callable[[Tensor], Tensor]:
    """Returns a function from tokens, [1, length], to logits, with the weights as exported.

    What it costs to store float matrices in 16 bits is for the evaluation to show.
    """

    @torch.no_grad()
    def logits(tokens: Tensor) -> Tensor:
        model = loading.load_mapped(checkpoint)  # anew, to hold no memory while OpenVINO does
        floats = {name: w.data for name, w in model.named_parameters()} | quantized.weights
        stored = {name: partial(ir.as_stored, w) for name, w in floats.items()}
        codes = QuantizedModel(quantized.tensors, input_scales=quantized.input_scales)
        streaming.stream(model, {**stored, **codes.replacements()})
        return torch.as_tensor(model(input_ids=tokens, use_cache=False).logits[0])

    return logits
