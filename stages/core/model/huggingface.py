"""Writes a float model as a Hugging Face checkpoint, and the small files of any such folder.

Transformers 5 saves configs in a spelling that version 4 refuses or silently misreads. So each
config is the original's own, with only what has changed written over it.
"""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.pytorch_utils import Conv1D

from stages.core.data import tokenizer_files
from stages.core.model import experts, generation_config, loading, unloaded
from stages.core.model.generation_config import Settings
from stages.core.pipeline import artifacts, pins

_MODULE = re.compile(r"'([^'.]+)\.")  # An `auto_map` has 'module.Class' in lists or dictionaries.
_DTYPES = ("dtype", "torch_dtype")
_TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json"),
)


def save_float(
    folder: Path,
    checkpoint: Path,
    tuned: dict[str, Tensor],
    tokenizer: PreTrainedTokenizerBase,
    generation: Settings,
    rotated: bool = False,
) -> None:
    """Writes an ordinary checkpoint, in fp32 so that no small update rounds away."""
    model = loading.load_as_saved(checkpoint, torch.float32)
    transposed = {f"{n}.weight" for n, layer in model.named_modules() if isinstance(layer, Conv1D)}
    weights = {n: (w.T if n in transposed else w).float().contiguous() for n, w in tuned.items()}
    experts.split(model)
    loading.apply_weights(model, weights)
    experts.join(model)
    save_model(folder, checkpoint, model, dtype="float32")
    unloaded.add_to(folder, unloaded.draft_head(checkpoint, rotated))
    finish(folder, checkpoint, tokenizer, generation)


def save_model(
    folder: Path, checkpoint: Path, model: PreTrainedModel, dtype: str | None = None
) -> None:
    """Writes the weights and the configs of `model`, which was loaded from `checkpoint`.

    `dtype` is the one to compute in, if that is not to be the checkpoint's.
    """
    model.generation_config = GenerationConfig()  # Transformers saves only what it finds flawless.
    model.save_pretrained(folder)
    config = config_of(model, checkpoint)
    if dtype:
        for section in [config, *(part for part in config.values() if isinstance(part, dict))]:
            section.update({key: dtype for key in _DTYPES if key in section})
    _write_config(folder / "config.json", config)
    copy_processor(folder, checkpoint)


def copy_processor(folder: Path, checkpoint: Path) -> None:
    """Copies the configs by which a multimodal model's images, videos and sound are prepared."""
    for file in checkpoint.glob("*processor_config.json"):
        shutil.copyfile(file, folder / file.name)


def config_of(model: PreTrainedModel, checkpoint: Path) -> dict[str, Any]:
    """Returns the checkpoint's config.json, with what has changed in `model` since its loading."""

    def updated(spelt: dict[str, Any], old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        for key, value in new.items():
            if value == old.get(key) or key.startswith("_") or key in (*_DTYPES, "architectures"):
                continue
            if not (isinstance(value, dict) and isinstance(old.get(key), dict)):
                spelt[key] = value
            elif section := updated(spelt.get(key) or {}, old[key], value):
                spelt[key] = section
        return spelt

    original = json.loads((checkpoint / "config.json").read_bytes())
    original.pop("transformers_weights", None)  # It names a file of the checkpoint.
    return updated(original, loading.load_config(checkpoint).to_dict(), model.config.to_dict())


def save_tokenizer(folder: Path, source: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Writes the tokenizer that was loaded from `source`, with the template that it has now."""
    tokenizer.save_pretrained(folder)
    for name in _TOKENIZER_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, folder / name)
    if not (source / _TOKENIZER_CONFIG).exists():
        return
    saved, config = (json.loads((f / _TOKENIZER_CONFIG).read_bytes()) for f in (folder, source))
    config.pop("chat_template", None)  # It has a file of its own now.
    if (kind := saved["tokenizer_class"]) != str(config.get("tokenizer_class")).removesuffix(
        "Fast"
    ):
        # The class that the original names would split text otherwise, or it names none.
        defaults = {"model_input_names": tokenizer.model_input_names} | tokenizer.special_tokens_map
        config = defaults | config | {"tokenizer_class": kind}
    _write_config(folder / _TOKENIZER_CONFIG, config)


def finish(
    folder: Path, checkpoint: Path, tokenizer: PreTrainedTokenizerBase, settings: Settings
) -> None:
    """Adds the tokenizer, the generation config and the manifest."""
    # Both vLLM and Transformers' pipelines sample unless they are told not to, each in its way.
    settings = {"do_sample": False} | settings | generation_config.sampling(settings)
    artifacts.write_json(folder / generation_config.FILE, settings)
    save_tokenizer(folder, checkpoint, tokenizer)
    make_portable(folder, checkpoint)
    tokenizer_files.require_same_text(folder, tokenizer)
    artifacts.write_manifest(folder, enabled=True)


def make_portable(folder: Path, checkpoint: Path) -> None:
    """Takes paths out of the folder's configs, and has them name only code that it holds.

    A tokenizer that Transformers 5 has saved gets the names that version 4 knows too.
    """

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
        if config.get("tokenizer_class") == "TokenizersBackend":
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
            # In version 4 that class adds token types, which `generate` refuses.
            config.setdefault("model_input_names", ["input_ids", "attention_mask"])
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        _write_config(file, config)


def _write_config(file: Path, config: dict[str, Any]) -> None:
    file.write_text(json.dumps(config, indent=2) + "\n")  # Some hold Infinity.


def _is_path(key: str, value: Any) -> bool:
    named = key.endswith(("_path", "_file", "_dir", "_folder"))
    return key.endswith("name_or_path") or (named and isinstance(value, str) and "/" in value)
