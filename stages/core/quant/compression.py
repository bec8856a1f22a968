"""Finds the student's starting point: plain rounding, AWQ with scale estimation, or GPTQ."""

from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.base.errors import UserError
from stages.core.data import batches
from stages.core.data.examples import Examples
from stages.core.model import blocks, devices, forward, heads
from stages.core.quant import fq_lora, layouts
from stages.core.quant.artifact import Compressed, scale_inputs
from stages.core.quant.gptq import sequential
from stages.core.quant.settings import Compress

_TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 8192}


def compress(
    model: PreTrainedModel,
    examples: Examples,
    settings: Compress,
    seed: int,
    device: torch.device = devices.CPU.device,
    scratch: Path | None = None,
) -> tuple[Compressed, dict[str, list[str]]]:
    """Returns the result, and what became of each matrix. `model` is of no use afterwards.

    `model` is in fp32 on the host. GPTQ keeps its working files in `scratch`.
    """
    torch.manual_seed(seed)
    if settings.init != "gptq":
        return _fit_with_nncf(model.to(device), examples, settings)

    chosen = range(min(settings.calibration_samples, len(examples)))
    longest = max(len(examples[index].tokens) for index in chosen)
    size = max(1, _TOKENS_AT_ONCE[device.type] // longest)
    head = heads.verified(model, batches.collate(examples, [0], model.device)).to(device)
    stack = blocks.capture(model, list(batches.by_length(examples, chosen, size, model.device)))
    result, report = _fit_with_nncf(model, examples, settings)
    for name, rounded in sequential.quantize(stack, head, result.layouts, scratch).items():
        fq_lora.set_grid(result.quantizers[name], rounded.grid)
        result.weights[name] = rounded.stored_weight()
    return result, report


def _fit_with_nncf(
    model: PreTrainedModel, examples: Examples, settings: Compress
) -> tuple[Compressed, dict[str, list[str]]]:
    count = min(settings.calibration_samples if settings.init == "awq" else 1, len(examples))
    calibration = list(batches.in_order(examples, range(count), 1, model.device))
    originals = {name: weight.data for name, weight in model.named_parameters()}
    embeddings = {
        f"{name}.weight"
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Embedding) or layer is model.get_output_embeddings()
    }
    before = forward.hidden_states(model, calibration[0])

    found, fitted, activation_scales = fq_lora.fit(
        model, [batch.tokens for batch in calibration], settings
    )
    if not any(layout.trainable for layout in found.values()):
        raise UserError(
            f"compress.group_size {settings.group_size} fits none of this model's layers. "
            "Choose a divisor of its hidden size, or -1 for one group per row."
        )
    changed = {
        name: model.get_parameter(name).data
        for name, original in originals.items()
        if not torch.equal(model.get_parameter(name), original)
    }
    input_scales = _assign(activation_scales, changed, originals)

    # NNCF's hooks do not fire below the top-level model, so this runs the rescaled float weights.
    scale_inputs(model, input_scales)
    if not forward.relative_error(forward.hidden_states(model, calibration[0]), before) < 1e-3:
        raise UserError(
            "AWQ's rescaling changed what the float model computes, as happens where the "
            "rescaled layers have biases. Set compress.init to gptq or rtn for this model."
        )
    matrices = [name for name, weight in originals.items() if weight.ndim > 1]
    report = layouts.report(found, matrices, embeddings, settings)
    return Compressed(found, fitted, changed, input_scales), report


def _assign(
    scales: list[Tensor], changed: dict[str, Tensor], originals: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Pair each factor on activations with the weight that AWQ divided by it.

    NNCF names such a factor after an operation in its own graph, not after the layer that it feeds.
    """
    return {
        name: scale
        for scale in scales
        for name, weight in changed.items()
        if weight.shape[1:] == scale.shape
        and torch.allclose(weight[0] * scale, originals[name][0], rtol=1e-4)  # rules out most, fast
        and torch.allclose(weight * scale, originals[name], rtol=1e-4)
    }
