"""Finds the files of weights that Transformers reads in a checkpoint, and refuses unsound ones."""

import json
import pickle
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from stages.core.errors import UserError, first_line

COPY_AGAIN = "Copy or download the model again."
INDEX = "model.safetensors.index.json"
ORIGINAL_SIZE = "original_size"  # in the index of a float copy of a quantized checkpoint
# Transformers reads the first of these that exists, unless the config names another.
_NAMES = ("model.safetensors", INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
# Mistral's own layout, shards of an earlier saving, and what a trainer or macOS leaves.
_NO_PART = re.compile(r"consolidated|model-\d+-of-|adapter_|optimizer|\.")
_FAULTS = (SafetensorError, OSError, RuntimeError, EOFError, pickle.PickleError)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_OF_A_QUANTIZER = re.compile(r"\.(weight_scale(_inv)?|weight_packed|scale_weight|qweight)$")


def find(folder: Path) -> list[Path]:
    """Returns the files that make up the model, without any backups or stale shards beside them."""
    named = json.loads((folder / "config.json").read_bytes()).get("transformers_weights")
    files = (folder / name for name in (named, *_NAMES) if name)
    if not (file := next(filter(Path.exists, files), None)):
        raise UserError(f"{folder} has no model.safetensors. {COPY_AGAIN}")
    if file.suffix != ".json":
        return [file]
    try:
        shards = set(json.loads(file.read_bytes())["weight_map"].values())
    except (ValueError, KeyError) as error:
        raise _damaged(file, error) from error
    return [folder / shard for shard in sorted(shards)]


def original_bytes(folder: Path) -> int:
    """Returns the size of the model's files, or of those that they are a float copy of."""
    index = json.loads((folder / INDEX).read_bytes()) if (folder / INDEX).exists() else {}
    noted = (index.get("metadata") or {}).get(ORIGINAL_SIZE)
    return int(noted or sum(file.stat().st_size for file in find(folder)))


def beside(folder: Path) -> list[Path]:
    """Returns the other files of tensors, which Transformers never opens and vLLM may."""
    others = sorted(set(folder.glob("*.safetensors")).difference(find(folder)))
    return [file for file in others if not _NO_PART.match(file.name) and _is_whole(file)]


def _is_whole(file: Path) -> bool:
    try:
        safe_open(file, "pt")
    except (SafetensorError, OSError) as error:
        if "mtp" in file.name:  # Any other is taken for a backup, which may be broken.
            raise _damaged(file, error) from error
        return False
    return True


def mapped(folder: Path) -> dict[str, Tensor]:
    """Returns the tensors as maps of their files, or none if those are not safetensors."""
    return read(file for file in find(folder) if file.suffix == ".safetensors")


def read(files: Iterable[Path]) -> dict[str, Tensor]:
    """Returns the tensors of these files, mapped unless torch wrote them before it could."""
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            if file.suffix == ".safetensors":
                tensors |= load_file(file)
            else:
                tensors |= torch.load(file, "cpu", weights_only=True, mmap=is_zipfile(file))
        except _FAULTS as error:
            raise _damaged(file, error) from error
    return tensors


def require_no_adapter(folder: Path) -> None:
    """Refuses a PEFT adapter, which Transformers would apply and an export would not."""
    if (folder / "adapter_config.json").exists():
        raise UserError(
            f"{folder} holds a PEFT adapter, which only `model` can be, and only in a folder "
            "without a whole model's weights. To take the adapter, move it to a folder of its own. "
            "To take the weights beside it, move adapter_config.json away."
        )


def require_sound(folder: Path) -> None:
    """Reads every weight, and refuses one that is quantized, no number or too large to export."""
    require_no_adapter(folder)
    for name, weight in _tensors(folder):
        holds_weights = name.endswith(".weight") or weight.is_floating_point()
        if _OF_A_QUANTIZER.search(name) or (holds_weights and weight.dtype not in _FLOATS):
            raise UserError(
                f"{folder} is already quantized: it has {name} in {weight.dtype}, though its "
                "config does not say so. Name its float original."
            )
        if not (holds_weights and weight.ndim and weight.numel()):  # A lone bound may be infinite.
            continue
        largest = torch.stack(weight.aminmax()).abs().max().float()
        if not largest.isfinite():
            raise UserError(
                f"{name} in {folder} holds {'NaN' if largest.isnan() else 'an infinite value'}, as "
                "after a training run that diverged. Name a checkpoint from before that."
            )
        if weight.ndim > 1 and largest > torch.finfo(torch.float16).max:
            raise UserError(
                f"{name} in {folder} holds {largest:.3g}, which is beyond the 65,504 of fp16, in "
                "which exports hold matrices and their scales. Name another checkpoint."
            )


def _tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for file in find(folder):
        try:
            if file.suffix != ".safetensors":
                yield from torch.load(file, "cpu", weights_only=True).items()
                continue
            for name in safe_open(file, "pt").keys():  # noqa: SIM118
                yield name, safe_open(file, "pt").get_tensor(name)  # anew, to let its pages go
        except _FAULTS as error:
            raise _damaged(file, error) from error


def _damaged(file: Path, error: Exception) -> UserError:
    fault = f"truncated or damaged ({first_line(error)})" if file.exists() else "missing"
    return UserError(f"{file} is {fault}. {COPY_AGAIN}")
