"""Opens the compressed and the tuned artifact. This is the one place that knows format 1."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from stages.core.errors import UserError
from stages.core.model import loading
from stages.core.pipeline import artifacts
from stages.core.quant import artifact
from stages.core.quant.artifact import GridOf, QuantizedModel, even_grid
from stages.core.quant.tensor import Scheme


def read(
    checkpoint: Path, compressed: Path, tuned: Path | None = None, grid_of: GridOf = even_grid
) -> QuantizedModel:
    """Returns the untuned model, or with `tuned` the tuned one, whichever release wrote each."""
    if artifacts.format_of(tuned or compressed) < artifact.FORMAT:
        return _migrated(checkpoint, compressed, tuned)
    if tuned and not artifacts.read_manifest(tuned).get("whole"):
        return read(checkpoint, compressed, None, grid_of) | artifact.read(tuned, grid_of)
    return artifact.read(tuned or compressed, grid_of)


@torch.no_grad()
def _migrated(checkpoint: Path, compressed: Path, tuned: Path | None) -> QuantizedModel:
    """Format 1 holds no codes, but NNCF's quantizers and the float weights that they round."""
    from stages.core.quant import fq_lora  # NNCF takes seconds to import

    if artifacts.format_of(compressed) == artifact.FORMAT:
        raise UserError(f"{tuned} is older than {compressed}. Run `dvc repro` to remake it.")
    layouts = artifacts.read_manifest(compressed)["layouts"]
    weights: dict[str, torch.Tensor] = {}
    for folder in filter(None, (compressed, tuned)):
        manifest = artifacts.read_manifest(folder)
        if manifest.get("weights") or manifest.get("layouts"):
            weights |= load_file(folder / "weights.safetensors")
    if not layouts:
        return QuantizedModel(weights=weights)
    newest, model, tensors = tuned or compressed, loading.load_mapped(checkpoint), {}
    stored = load_file(newest / "quantizers.safetensors")
    for name, layout in layouts.items():
        scheme = Scheme(layout["bits"], layout["grouped_shape"][-1], layout["symmetric"])
        quantizer = fq_lora.build(scheme, layout["shape"], layout["rank"])
        for key, tensor in fq_lora.tensors(quantizer).items():
            if (saved := stored.get(f"{name}.{key}")) is None or saved.numel() != tensor.numel():
                raise UserError(f"{newest} does not fit {name}. Run `dvc repro` to remake it.")
            tensor.copy_(saved.view_as(tensor))
        weight = weights.pop(name) if name in weights else model.get_parameter(name).data
        tensors[name] = fq_lora.absorbed(quantizer, weight, scheme)
    input_scales = load_file(compressed / "input_scales.safetensors")
    return QuantizedModel(tensors, weights, input_scales).with_fp16_scales()
