"""Writes a float model as a Hugging Face checkpoint, and the small files of any such folder."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoProcessor, GenerationConfig, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.pytorch_utils import Conv1D

from stages.core.base import artifacts, pins
from stages.core.model import experts, generation_config, loading
from stages.core.model.generation_config import Settings

_MODULE = re.compile(r"'([^'.]+)\.")  # An `auto_map` has 'module.Class' in lists or dictionaries.


def save_float(
    folder: Path,
    checkpoint: Path,
    tuned: dict[str, Tensor],
    tokenizer: PreTrainedTokenizerBase,
    generation: Settings,
) -> None:
    """Writes an ordinary checkpoint, in fp32 so that no small update rounds away."""
    model = loading.load_as_saved(checkpoint, torch.float32)
    transposed = {f"{n}.weight" for n, layer in model.named_modules() if isinstance(layer, Conv1D)}
    weights = {n: (w.T if n in transposed else w).float().contiguous() for n, w in tuned.items()}
    experts.split(model)
    loading.apply_weights(model, weights)
    experts.join(model)
    if loading.is_multimodal(model.config):
        AutoProcessor.from_pretrained(checkpoint).save_pretrained(folder)
    model.generation_config = GenerationConfig()  # Transformers saves only what it finds flawless.
    model.save_pretrained(folder)
    finish(folder, checkpoint, tokenizer, generation)


def finish(
    folder: Path, checkpoint: Path, tokenizer: PreTrainedTokenizerBase, settings: Settings
) -> None:
    """Adds the tokenizer, the generation config and the manifest."""
    # Both vLLM and Transformers' pipelines sample unless they are told not to, each in its way.
    settings = {"do_sample": False} | settings | generation_config.sampling(settings)
    artifacts.write_json(folder / generation_config.FILE, settings)
    tokenizer.save_pretrained(folder)
    make_portable(folder, checkpoint)
    artifacts.write_manifest(folder, enabled=True)


def make_portable(folder: Path, checkpoint: Path) -> None:
    """Takes paths out of the folder's configs, and has them name only code that it holds."""

    def portable(entries: dict[str, Any]) -> dict[str, Any]:
        if not pins.may_run_code():  # Then Transformers' own classes made the export.
            entries.pop("auto_map", None)
        for module in _MODULE.findall(repr(entries.get("auto_map"))):
            if (source := checkpoint / f"{module}.py").exists():
                for file in [source, *map(Path, get_relative_import_files(source))]:
                    shutil.copyfile(file, folder / file.name)
        return {key: value for key, value in entries.items() if not _is_path(key, value)}

    for file in folder.glob("*config.json"):
        config = json.loads(file.read_bytes(), object_hook=portable)
        file.write_text(json.dumps(config, indent=2) + "\n")  # Some hold Infinity.


def _is_path(key: str, value: Any) -> bool:
    named = key.endswith(("_path", "_file", "_dir", "_folder"))
    return key.endswith("name_or_path") or (named and isinstance(value, str) and "/" in value)
