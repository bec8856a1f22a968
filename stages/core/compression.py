"""Finds the student's starting point: plain rounding, or AWQ with scale estimation."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core import batches, layouts, models, quantizers
from stages.core.compressed import Compressed, scale_inputs
from stages.core.errors import UserError
from stages.core.examples import Examples
from stages.core.schema import Compress


def compress(
    model: PreTrainedModel, examples: Examples, settings: Compress, seed: int
) -> tuple[Compressed, dict[str, list[str]]]:
    """Returns the result, and what became of each matrix. `model` is of no use afterwards."""
    torch.manual_seed(seed)
    count = min(settings.calibration_samples if settings.init == "awq" else 1, len(examples))
    calibration = list(batches.in_order(examples, range(count), 1, model.device))
    originals = {name: weight.data for name, weight in model.named_parameters()}
    embeddings = {
        f"{name}.weight"
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Embedding) or layer is model.get_output_embeddings()
    }
    before = models.hidden_states(model, calibration[0])

    found, fitted, activation_scales = quantizers.fit(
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
    if not models.relative_error(models.hidden_states(model, calibration[0]), before) < 1e-3:
        raise UserError(
            "AWQ's rescaling changed what the float model computes, as happens where the "
            "rescaled layers have biases. Set compress.init to rtn for this model."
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
