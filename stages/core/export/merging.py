"""Turns a PEFT adapter and its base model into one checkpoint."""

import re
import shutil
from pathlib import Path

import peft
import torch
from safetensors import SafetensorError
from transformers import AutoProcessor, GenerationConfig

from stages.core.base import artifacts, pins
from stages.core.data import tokenizer_files
from stages.core.errors import UserError, first_line
from stages.core.export import huggingface
from stages.core.model import generation_config, loading, weight_files

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TEMPLATE = "chat_template.jinja"
_WHOLE_EMBEDDING = re.compile(r"(embed_tokens|wte|lm_head)(\.base_layer)?\.weight$")


def write(folder: Path, adapter: Path, base: pins.Pin) -> None:
    """Writes the checkpoint. What was saved with the adapter takes the place of the base's."""
    config = loading.load_config(pins.fetch_config(base))
    if getattr(config, "quantization_config", None):
        raise UserError(
            f"the adapter's base, {base.name}, is already quantized. Set base_model_name_or_path "
            f"in its {pins.ADAPTER_CONFIG} to the float original."
        )
    weight_files.require_sound(checkpoint := pins.fetch(base))
    model = loading.load_as_saved(checkpoint, config.dtype or torch.float32)
    try:
        if peft.PeftConfig.from_pretrained(str(adapter)).is_prompt_learning:
            raise UserError(
                f"{adapter} is a learnt prompt, which no weights can hold. Name a LoRA."
            )
        stored = peft.load_peft_weights(str(adapter), device="cpu")
        sizes = [len(weight) for key, weight in stored.items() if _WHOLE_EMBEDDING.search(key)]
        if sizes and sizes[0] != len(model.get_input_embeddings().weight):  # Tokens were added.
            model.resize_token_embeddings(sizes[0], mean_resizing=False)
        model = peft.PeftModel.from_pretrained(model, str(adapter), torch_device="cpu")
        loaded = model.load_adapter(str(adapter), "default", torch_device="cpu")
        if unmatched := [*loaded.missing_keys, *loaded.unexpected_keys]:
            raise ValueError(f"{len(unmatched)} weights have no match, such as {unmatched[0]}")
        model = model.merge_and_unload(safe_merge=True)
    except (ValueError, RuntimeError, OSError, SafetensorError) as error:
        raise UserError(
            f"PEFT cannot merge {adapter} into {base.name} ({first_line(error)}). Check that the "
            f"adapter is whole, and that its {pins.ADAPTER_CONFIG} names the model it was tuned on."
        ) from error
    head, embedding = model.get_output_embeddings().weight, model.get_input_embeddings().weight
    if head.data_ptr() != embedding.data_ptr():
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = (
            False
        )
    model.generation_config = GenerationConfig()  # Transformers saves only what it finds flawless.
    model.save_pretrained(folder)
    _add_small_files(folder, adapter, checkpoint, loading.is_multimodal(config))


def _add_small_files(folder: Path, adapter: Path, checkpoint: Path, sees: bool) -> None:
    def source(*names: str) -> Path:
        return adapter if any((adapter / name).exists() for name in names) else checkpoint

    if sees:
        AutoProcessor.from_pretrained(checkpoint).save_pretrained(folder)
    tokenizer = tokenizer_files.load(source(*_TOKENIZERS))
    tokenizer.save_pretrained(folder)
    if (adapter / _TEMPLATE).exists():
        shutil.copyfile(adapter / _TEMPLATE, folder / _TEMPLATE)
    settings = generation_config.read(source(generation_config.FILE))
    # It has learnt to end its replies as its own tokenizer and template do.
    settings = generation_config.with_stops(settings, tokenizer_files.load(folder), learns=True)
    artifacts.write_json(folder / generation_config.FILE, settings)
    huggingface.make_portable(folder, checkpoint)
