"""Writes a checkpoint in FP8 or MXFP4 as one in float, holding only a file of it at a time.

Later stages take the copy for the original, and map its files as they do any other's.
"""

import copy
import json
import math
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedConfig

from stages.core.errors import UserError
from stages.core.model import loading, unloaded, weight_files
from stages.core.pipeline import artifacts, checks, pins

FILE_BYTES = 10**9  # A larger tensor has a file to itself.
KEPT = "mxfp4"  # the copy's folder for the experts as they were stored
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.py", "*.jinja", "*templates/*.jinja")
_OF_THE_WEIGHTS = re.compile(r"index\.json$|quant.*config\.json$")
_SCALES = ("_scale_inv", "_scale")  # Despite its name, the first multiplies too.
_OF_WEIGHTS = re.compile(r"\.weight_(scale(_inv)?|g_idx)$|_proj_scale(s|_inv)?$")
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_LEVELS = torch.cat([_E2M1, -_E2M1])
_BY_BYTE = torch.cartesian_prod(_LEVELS, _LEVELS).flip(1)  # A byte's low half comes first.
_FIX = "Copy or download the model again, or name its float original."


def quantization(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what a config.json says of quantized weights, or refuses those that are not read."""
    sections = config, config.get("text_config") or {}
    stated: dict[str, Any] = next(
        filter(None, (section.get("quantization_config") for section in sections)), {}
    )
    method = stated.get("quant_method")
    if method == "compressed-tensors":
        is_read = (
            {(w.get("type"), w.get("num_bits"), w.get("symmetric", True)) for w in _groups(stated)}
            == {("float", 8, True)}
            and (stated.get("sparsity_config") or {}).get("format", "dense") == "dense"
            and not stated.get("transform_config")
        )
    elif method == "mxfp4":
        is_read = config.get("model_type") == "gpt_oss"
    else:
        is_read = method in ("fp8", "fbgemm_fp8") and config.get("expert_dtype") != "fp4"
    if stated and not is_read:
        raise UserError(
            f"{name} is already quantized{f' by {method}' if method else ''}, and of such models "
            "only those in plain FP8 and gpt-oss in MXFP4 can be read. Name its float original."
        )
    return stated


def _groups(stated: Mapping[str, Any]) -> list[dict[str, Any]]:
    groups = (stated.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if group.get("weights")]


def disk_bytes(name: str, config: PreTrainedConfig) -> int:
    """Returns about what the float copy takes, or 0 if the model needs none."""
    if not (stated := quantization(name, config.to_dict())):
        return 0
    weights = dict(loading.on_meta(copy.deepcopy(config)).named_parameters())
    in_stacks = sum(weight.numel() for weight in weights.values() if weight.ndim == 3)
    kept = in_stacks * 17 // 32 if stated["quant_method"] == "mxfp4" else 0
    return int(2 * sum(weight.numel() for weight in weights.values()) + kept)


def fetch(folder: Path, model: pins.Pin) -> None:
    """Downloads the model and writes the copy, unless its config shows that this would fail."""
    weight_files.require_no_adapter(described := pins.fetch_config(model))
    needed = disk_bytes(model.name, loading.load_config(described))
    checks.require_room(folder, needed, f"{model.name}'s weights in float", "use a larger disk")
    write(folder, pins.fetch(model))


def write(folder: Path, checkpoint: Path) -> None:
    """Writes the copy. Its weights get the dtype that the checkpoint's float ones have."""
    config = json.loads((checkpoint / "config.json").read_bytes())
    stated, files = quantization(str(checkpoint), config), weight_files.find(checkpoint)
    stored = unloaded.tensors(checkpoint) | weight_files.read(files)
    folder.mkdir(parents=True, exist_ok=True)
    for file in (file for pattern in _SMALL_FILES for file in checkpoint.glob(pattern)):
        if not _OF_THE_WEIGHTS.search(file.name) and file.name != artifacts.MANIFEST:
            (target := folder / file.relative_to(checkpoint)).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)
    for section in (config, config.get("text_config") or {}):
        section.pop("quantization_config", None)
    config.pop("transformers_weights", None)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")  # Some hold Infinity.

    # No float model needs these. They lie beside it, so that each export can name them.
    spare = [name for name in stored if unloaded.OF_ACTIVATIONS.search(name)]
    unloaded.add_to(folder, {name: stored.pop(name) for name in spare})
    for name in [name for name in stored if name.endswith("_proj_blocks")]:
        (folder / KEPT).mkdir(exist_ok=True)
        parts = {key: stored[key] for key in (name, _scales_of(name)) if key in stored}
        save_file(parts, folder / KEPT / f"{len(list((folder / KEPT).iterdir()))}.safetensors")
    sizes, makers = _plan(stored, stated, checkpoint)
    _save(folder, sizes, makers, sum(file.stat().st_size for file in files))


def mxfp4(checkpoint: Path) -> dict[str, tuple[Tensor, Tensor]]:
    """Returns the experts that the original of this copy held in MXFP4, as maps of their bytes.

    By each weight's name in the loaded model, it gives the codes, [rows, columns / 32, 16], and
    their exponents, [rows, columns / 32]. Tuning or an adapter may since have changed the weight.
    """
    kept = weight_files.read(sorted((checkpoint / KEPT).glob("*.safetensors")))
    return {
        f"{match[1]}.{number}.{match[2]}.weight": expert
        for match in filter(None, map(re.compile(r"(.+)\.(\w+)_blocks").fullmatch, kept))
        for number, expert in enumerate(
            zip(kept[match[0]], kept[_scales_of(match[0])], strict=True)
        )
    }


def of_mxfp4(codes: Tensor, exponents: Tensor) -> Tensor:
    """Returns one expert's matrix in fp32, [rows, columns]."""
    levels = torch.nn.functional.embedding(codes.int(), _BY_BYTE).flatten(-2)
    return levels.mul_(_factors(exponents)[..., None]).flatten(-2)


def _scales_of(blocks: str) -> str:
    return blocks.removesuffix("blocks") + "scales"


def _plan(
    stored: Mapping[str, Tensor], stated: Mapping[str, Any], checkpoint: Path
) -> tuple[dict[str, int], dict[str, Callable[[], Tensor]]]:
    """Returns each float tensor's bytes and the means to compute it, if all scales find a use."""

    def fault(name: str, reason: str) -> UserError:
        return UserError(f"{name} in {checkpoint} {reason}. {_FIX}")

    floats = [
        weight
        for name, weight in stored.items()
        if weight.is_floating_point() and weight.itemsize > 1 and not _OF_WEIGHTS.search(name)
    ]
    dtype = max(floats, key=torch.numel).dtype if floats else torch.bfloat16
    tiles = [stated.get("weight_block_size")]
    tiles += [w.get("block_structure") or [1, w.get("group_size")] for w in _groups(stated)]
    sizes, makers, used = {}, dict[str, Callable[[], Tensor]](), set()
    for name, weight in stored.items():
        if name.endswith("_proj_blocks"):
            scales = stored.get(partner := _scales_of(name))
            if scales is None or weight.shape != (*scales.shape, 16) or weight.ndim != 4:
                raise fault(name, "lacks a scale for each of its blocks of 32 weights")
            name = name.removesuffix("_blocks")
            sizes[name] = 2 * weight.numel() * dtype.itemsize
            makers[name] = partial(_stack_of_mxfp4, weight, scales, dtype)
            used.add(partner)
        elif _OF_WEIGHTS.search(name) or name.endswith(".weight_zero_point"):  # Those are all 0.
            continue
        elif weight.is_floating_point() and weight.itemsize == 1:
            partner = next((name + end for end in _SCALES if name + end in stored), "")
            if not (partner and (grid := _grid(weight, stored[partner], tiles))):
                raise fault(name, "is in FP8, and has no scales that fit its shape")
            sizes[name] = weight.numel() * dtype.itemsize
            makers[name] = partial(_of_fp8, weight, *grid, dtype)
            used.add(partner)
        else:
            sizes[name], makers[name] = weight.nbytes, weight.contiguous
    if unused := sorted(set(filter(_OF_WEIGHTS.search, stored)) - used):
        raise fault(unused[0], "belongs to no weight that is in plain FP8 or MXFP4")
    return sizes, makers


def _grid(weight: Tensor, scales: Tensor, tiles: list[Any]) -> tuple[Tensor, list[int]] | None:
    """Returns the scales as [matrices, down, across], and the rows and columns that each covers.

    `tiles` are the sizes that the config names. Only those can leave smaller tiles at the edges.
    """
    if weight.ndim < 2:
        return None
    count, shape = math.prod(weight.shape[:-2]), weight.shape[-2:]
    if scales.numel() in (1, count):
        scales = scales.reshape(-1, 1, 1).expand(count, 1, 1)
    elif scales.shape == shape[:1] and count == 1:
        scales = scales[None, :, None]
    elif scales.ndim == weight.ndim and scales.shape[:-2] == weight.shape[:-2]:
        scales = scales.reshape(count, *scales.shape[-2:])
    else:
        return None
    for tile in tiles:
        if tile and all(tile) and scales.shape[1:] == tuple(map(_ceil_div, shape, tile)):
            return scales, list(tile)
    even, rests = zip(*map(divmod, shape, scales.shape[1:]), strict=True)
    return None if any(rests) else (scales, list(even))


def _ceil_div(length: int, size: int) -> int:
    return -(-length // size)


def _factors(scales: Tensor) -> Tensor:
    """Bytes hold an exponent, with a bias of 127."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def _of_fp8(weight: Tensor, scales: Tensor, tile: list[int], dtype: torch.dtype) -> Tensor:
    result, (rows, columns) = torch.empty(weight.shape, dtype=dtype), weight.shape[-2:]
    down, across = torch.arange(rows) // tile[0], torch.arange(columns) // tile[1]
    matrices = (whole.view(-1, rows, columns) for whole in (result, weight))
    for matrix, codes, grid in zip(*matrices, scales, strict=True):
        matrix.copy_(codes.float().mul_(_factors(grid)[:, across][down]))
    return result


def _stack_of_mxfp4(codes: Tensor, exponents: Tensor, dtype: torch.dtype) -> Tensor:
    """In float, gpt-oss holds its experts as [experts, inputs, outputs]."""
    count, rows, blocks = exponents.shape
    result = torch.empty(count, 32 * blocks, rows, dtype=dtype)
    for matrix, *expert in zip(result, codes, exponents, strict=True):
        matrix.copy_(of_mxfp4(*expert).to(dtype).T)
    return result


def _save(
    folder: Path, sizes: dict[str, int], makers: Mapping[str, Callable[[], Tensor]], original: int
) -> None:
    files: dict[str, list[str]] = defaultdict(list)
    number, held = 1, 0
    for name, size in sorted(sizes.items()):
        if held and held + size > FILE_BYTES:
            number, held = number + 1, 0
        files[f"model-{number:05}.safetensors"].append(name)
        held += size
    for file, names in files.items():
        save_file({name: makers[name]() for name in names}, folder / file, {"format": "pt"})
    index = {
        "metadata": {"total_size": sum(sizes.values()), weight_files.ORIGINAL_SIZE: original},
        "weight_map": {name: file for file, names in files.items() for name in names},
    }
    artifacts.write_json(folder / weight_files.INDEX, index)
