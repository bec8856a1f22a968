"""Exports a quantized model, and proves that the export is that model."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stages.core.data import batches, tokenization
from stages.core.data.examples import Examples
from stages.core.errors import UserError
from stages.core.formats.format import Export
from stages.core.formats.openvino import genai_check, ir, runtime, token_check
from stages.core.model import devices, forward, loading, streaming
from stages.core.pipeline.settings import Params
from stages.core.quant.artifact import QuantizedModel

_TOLERANCE = 0.01
_CHECKED_TOKENS = 256


def write(
    export: Export, p: Params, quantized: QuantizedModel, examples: Examples, device: torch.device
) -> dict[str, Any]:
    """Writes the traced graph with these weights, and checks it. Returns notes for the card.

    It must give torch's logits on the first example, and behave as torch does in GenAI.
    """
    folder, checkpoint = export.folder, export.served.checkpoint
    ir.write(folder, export.prepared / ir.TRACE, quantized)
    advice = "Install the packages in requirements.txt, or choose another architecture."
    weights = sum(w.shape.numel() for w in quantized.tensors.values() if w.scheme.bits == 4)
    if (stored := ir.four_bit_elements(folder)) < weights:
        raise UserError(
            f"the export has only {stored:,} of {weights:,} weights in 4 bits. {advice}"
        )

    tokens = batches.collate(examples, [0], devices.CPU.device).tokens[:, :_CHECKED_TOKENS]
    logits = runtime.exact_logits(folder, tokens)
    in_torch = torch_logits(checkpoint, quantized, device)
    if not (expected := in_torch(tokens)).isfinite().all():
        raise UserError(
            "the model's logits are not finite, in torch as well, so a weight has overflowed. "
            "If it was tuned, lower lr."
        )
    error = forward.relative_error(logits, expected)
    del logits, expected
    if not error <= _TOLERANCE:
        raise UserError(
            f"the export's logits disagree with the torch student's: the relative error is "
            f"{error:.3g}, and {_TOLERANCE} is allowed. {advice}"
        )
    tokenizer = tokenization.load_tokenizer(checkpoint)
    rows = (example.tokens.tolist() for example in examples)
    texts = map(tokenizer.decode, rows)
    token_check.require_same(folder, tokenizer, texts, p.export.max_token_mismatch)
    notes = genai_check.check(folder, checkpoint, export.served.chat, in_torch)
    if ir.is_multimodal(folder):
        notes["tower_bytes"] = ir.tower_bytes(folder)
    print(f"OpenVINO's logits match torch's within {error:.1e}")
    return {"four_bit_weights": weights, "written": _traced(folder, checkpoint), **notes}


def _traced(folder: Path, checkpoint: Path) -> list[str]:
    """Returns the names of the language model's tensors, and of each tower's that has a graph."""
    config = loading.load_config(checkpoint)
    senses = {file.name.split("_")[1] for file in filter(ir.is_tower, ir.files(folder))}
    return list(loading.skeleton(config).state_dict()) + [
        name
        for name in loading.on_meta(config).state_dict()
        if ("audio" if "audio" in name else "vision") in senses
    ]


def torch_logits(
    checkpoint: Path, quantized: QuantizedModel, device: torch.device = devices.CPU.device
) -> Callable[[Tensor], Tensor]:
    """Returns a function from tokens, [1, length], to logits, with the weights as exported.

    What it costs to store float matrices in 16 bits is for the evaluation to show.
    """

    @torch.no_grad()
    def logits(tokens: Tensor) -> Tensor:
        model = loading.load_mapped(checkpoint)  # anew, to hold no memory while OpenVINO does
        floats = {name: w.data for name, w in model.named_parameters()} | quantized.weights
        stored = {name: partial(ir.as_stored, w) for name, w in floats.items()}
        codes = QuantizedModel(quantized.tensors, input_scales=quantized.input_scales)
        streaming.stream(model, {**stored, **codes.replacements(device)}, blocks_on=device)
        return torch.as_tensor(model(input_ids=tokens, use_cache=False).logits[0])

    return logits
