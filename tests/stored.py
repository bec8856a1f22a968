"""Turns a float checkpoint into one in FP8 or MXFP4, in place, as their publishers lay them out."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

LEVELS = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
_ROUNDED = re.compile(r"(layers\.\d+\..*(_proj|\.w[123])(\.weight)?|mtp\.fc\.weight)$")


def _compressed_tensors(**weights):
    weights = {"type": "float", "num_bits": 8, "symmetric": True} | weights
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }


# Each with its tile, what follows a weight's name in that of its scales, and its config.
FP8 = {
    "blocks": ((32, 32), "_scale_inv", {"quant_method": "fp8", "weight_block_size": [32, 32]}),
    "ragged": ((80, 48), "_scale_inv", {"quant_method": "fp8", "weight_block_size": [80, 48]}),
    "mistral": (
        (None, None),
        "_scale_inv",
        {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"},
    ),
    "ct-tensor": ((None, None), "_scale", _compressed_tensors(strategy="tensor")),
    "ct-channel": ((1, None), "_scale", _compressed_tensors(strategy="channel")),
    "ct-block": (
        (32, 64),
        "_scale",
        _compressed_tensors(strategy="block", block_structure=[32, 64]),
    ),
}


def read(folder):
    return {n: w.clone() for n, w in load_file(folder / "model.safetensors").items()}


def write(folder, tensors, quantization=None):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if quantization:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(
            json.dumps(config | {"quantization_config": quantization})
        )


def as_fp8(folder, layout="blocks"):
    """Returns the float tensors that the checkpoint then stands for, worked out tile by tile."""
    tile, suffix, quantization = FP8[layout]
    tensors, floats = read(folder), read(folder)
    for name, weight in floats.items():
        if not _ROUNDED.search(name):
            continue
        rows, columns = (size or whole for size, whole in zip(tile, weight.shape[-2:], strict=True))
        codes, scales = torch.empty_like(weight, dtype=torch.float8_e4m3fn), []
        for top in range(0, weight.shape[-2], rows):
            scales.append([])
            for left in range(0, weight.shape[-1], columns):
                part = ..., slice(top, top + rows), slice(left, left + columns)
                scale = weight[part].float().abs().amax((-2, -1), keepdim=True) / 448
                scale = scale if suffix == "_scale_inv" else scale.to(weight.dtype).float()
                codes[part] = (weight[part] / scale).clamp(-448, 448)
                weight[part] = codes[part].float() * scale
                scales[-1].append(scale)
        grid = torch.cat([torch.cat(row, -1) for row in scales], -2)
        if tile == (None, None) and weight.ndim == 2:
            grid = grid.reshape(() if layout == "mistral" else 1)
        tensors[name] = codes
        tensors[name + suffix] = grid if suffix == "_scale_inv" else grid.to(weight.dtype)
        if layout == "mistral":
            joined = name.removesuffix("weight") if name.endswith("weight") else f"{name}_"
            tensors[f"{joined}activation_scale"] = torch.ones(())
    write(folder, tensors, quantization)
    return floats


def as_mxfp4(folder):
    """Takes a gpt-oss. Returns the tensors as they are then stored."""
    tensors = read(folder)
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        blocks = tensors.pop(name).mT.float().unflatten(-1, (-1, 32))
        exponents = (blocks.abs().amax(-1) / LEVELS[-1]).log2().ceil().clamp(min=-126)
        sizes = blocks.abs() / exponents.exp2()[..., None]
        codes = (sizes[..., None] - torch.tensor(LEVELS)).abs().argmin(-1) + 8 * (blocks < 0)
        tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte().contiguous()
        tensors[f"{name}_scales"] = (exponents + 127).byte().contiguous()
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    write(folder, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": kept})
    return tensors
