"""Turns a PEFT adapter and its base model into one checkpoint, with the logits that PEFT gives.

All later stages take that checkpoint for the original, so only here can a bad merge be seen.
"""

import re
import shutil
import statistics
import warnings
from pathlib import Path

import peft
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.data import tokenizer_files
from stages.core.errors import UserError, first_line
from stages.core.model import (
    dequantizing,
    forward,
    generation_config,
    huggingface,
    loading,
    unloaded,
    weight_files,
)
from stages.core.pipeline import artifacts, pins

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TEMPLATE = "chat_template.jinja"
_WHOLE = r"(\.(token_adapter|base_layer|original_module|modules_to_save|default))*\.weight"
_MAX_ERROR = 1e-3  # of the logits' spread
_FAULTS = (ValueError, TypeError, LookupError, RuntimeError, OSError, SafetensorError)


def write(folder: Path, adapter: Path, base: pins.Pin) -> None:
    """Writes the checkpoint in fp32, since 16 bits would round much of a small update away.

    What was saved with the adapter takes the place of the base's.
    """
    if not pins.is_quantized(base):
        _write(folder, adapter, pins.fetch(base), base)
        return
    try:
        dequantizing.quantization(base.name, loading.load_config(pins.fetch_config(base)).to_dict())
    except UserError as error:
        raise UserError(
            f"the adapter's base, {base.name}, is already quantized. Set base_model_name_or_path "
            f"in its {pins.ADAPTER_CONFIG} to the float original."
        ) from error
    dequantizing.fetch(checkpoint := folder / "base", base)
    _write(folder, adapter, checkpoint, base)
    if (kept := checkpoint / dequantizing.KEPT).exists():
        kept.rename(folder / kept.name)
    shutil.rmtree(checkpoint)


def _write(folder: Path, adapter: Path, checkpoint: Path, base: pins.Pin) -> None:
    weight_files.require_sound(checkpoint)
    model = loading.load_as_saved(checkpoint, torch.float32)
    try:
        wrapped = _adapted(model, adapter)
    except _FAULTS as error:
        raise UserError(
            f"PEFT cannot merge {adapter} into {base.name} ({first_line(error)}). Check that the "
            f"adapter is whole, and that its {pins.ADAPTER_CONFIG} names the model it was tuned on."
        ) from error
    tokens = _probe(model.config.get_text_config().vocab_size)
    with torch.no_grad():
        expected = wrapped(input_ids=tokens, use_cache=False).logits
    huggingface.save_model(folder, checkpoint, model := _merged(wrapped, adapter))
    unloaded.add_to(folder, _unloaded(checkpoint, model))
    _add_small_files(folder, adapter, checkpoint)

    del model, wrapped
    logits = loading.load(folder)(input_ids=tokens, use_cache=False).logits
    # In a few sequences, rounding alone may send a token to another expert.
    difference = statistics.median(map(forward.relative_error, logits, expected))
    if not difference <= _MAX_ERROR:
        reason = f"the merged logits differ from PEFT's by {difference:.2g} of their spread"
        raise _unmergeable(adapter, reason)


def _adapted(model: PreTrainedModel, adapter: Path) -> peft.PeftModel:
    """Returns `model` with the adapter beside its weights, as PEFT runs it."""
    config = peft.PeftConfig.from_pretrained(str(adapter))
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise _unmergeable(adapter, "it is a learnt prompt")
    if getattr(config, "alora_invocation_tokens", None):
        raise _unmergeable(adapter, "it acts only after its invocation tokens")
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    names = "|".join(n.rpartition(".")[2] for n, layer in model.named_modules() if layer in tables)
    table = rf"\.({names})"
    stored = peft.load_peft_weights(str(adapter), device="cpu")
    _add_biases(model, [key for key in stored if key.endswith(".lora_B.bias")])
    torch.manual_seed(0)  # for new rows that the adapter does not hold
    if (size := _vocabulary_size(model, adapter, stored, table)) != len(tables[0].weight):
        model.resize_token_embeddings(size)
    wrapped = peft.PeftModel.from_pretrained(model, str(adapter), torch_device="cpu")
    # Only this call tells which weights had no match.
    renamed = getattr(model, "_checkpoint_conversion_mapping", None)
    loaded = wrapped.load_adapter(str(adapter), "default", torch_device="cpu", key_mapping=renamed)
    # After a resize PEFT saves each table under several names, and reads only one of them.
    spare = re.compile(rf"{table}({_WHOLE}|.*\.bias|\.token_adapter\..*)$")
    unused = [key for key in loaded.unexpected_keys if not spare.search(key)]
    if unmatched := [*loaded.missing_keys, *unused]:
        raise ValueError(f"{len(unmatched)} weights have no match, such as {unmatched[0]}")
    return wrapped.eval()


def _add_biases(model: PreTrainedModel, needed: list[str]) -> None:
    """Gives layers a bias of zeros to merge the LoRA's into, where the config has a switch."""
    config = model.config.get_text_config()
    switches = [
        switch
        for switch, part in {"attention_bias": ".self_attn.", "mlp_bias": ".mlp."}.items()
        if getattr(config, switch, None) is False and any(part in key for key in needed)
    ]
    if not switches:
        return
    config.update(dict.fromkeys(switches, True))
    biased = loading.skeleton(model.config).state_dict()
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and layer.bias is None and f"{name}.bias" in biased:
            layer.bias = nn.Parameter(torch.zeros(layer.out_features), requires_grad=False)


def _vocabulary_size(
    model: PreTrainedModel, adapter: Path, stored: dict[str, Tensor], table: str
) -> int:
    """Returns how many tokens the model had when it was tuned. `table` matches their layers."""
    for key, weight in stored.items():
        if re.search(rf"{table}({_WHOLE}|\.lora_B\.weight)$", key):
            return len(weight)
        if re.search(rf"{table}\.lora_embedding_A$", key):
            return int(weight.shape[1])
    tokens = len(tokenizer_files.load(adapter)) if _holds(adapter, *_TOKENIZERS) else 0
    return max(tokens, len(model.get_input_embeddings().weight))


def _probe(vocabulary_size: int) -> Tensor:
    """Returns short sequences from all over the vocabulary. Each ends in the newest tokens."""
    spread = (torch.arange(64) * vocabulary_size // 64).view(4, 16).T
    return torch.cat([spread, torch.arange(vocabulary_size)[-4:].expand(16, -1)], dim=1)


def _merged(wrapped: peft.PeftModel, adapter: Path) -> PreTrainedModel:
    """Returns the plain model. Its head stays tied only if the adapter has left the two equal."""
    config = wrapped.get_base_model().config
    was_tied = any(getattr(c, "tie_word_embeddings", 0) for c in (config, config.get_text_config()))
    _unshare(wrapped)
    if getattr(settings := wrapped.peft_config["default"], "layer_replication", None):
        settings.layer_replication = None  # PEFT refuses those only because they share weights.
    try:
        with warnings.catch_warnings(action="ignore"):  # of tied weights, which are apart now
            model: PreTrainedModel = wrapped.merge_and_unload(safe_merge=True)
    except (*_FAULTS, AttributeError) as error:  # Some kinds lack the method.
        raise _unmergeable(adapter, first_line(error)) from error
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if was_tied:
        if tied := torch.allclose(head.weight, embedding.weight, atol=1e-7):
            head.weight = embedding.weight
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = tied
    return model


def _unloaded(checkpoint: Path, merged: PreTrainedModel) -> dict[str, Tensor]:
    """Returns what Transformers left in the base. A draft head's tables follow the vocabulary."""
    extra = unloaded.tensors(checkpoint)
    tables = {
        ".embed_tokens.weight": merged.get_input_embeddings().weight.data,
        ".shared_head.head.weight": merged.get_output_embeddings().weight.data,
    }
    return extra | {
        name: table.to(weight.dtype, copy=True)
        for name, weight in extra.items()
        for suffix, table in tables.items()
        if name.endswith(suffix) and weight.shape != table.shape
    }


def _unshare(model: nn.Module) -> None:
    """Gives each layer weights of its own, so that what is merged into one reaches no other."""
    seen = set()
    for layer in model.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight.data_ptr() in seen:
                layer.register_parameter(name, nn.Parameter(weight.data.clone(), False))
            seen.add(weight.data_ptr())


def _unmergeable(adapter: Path, reason: str) -> UserError:
    return UserError(
        f"{adapter} cannot be merged into the weights of its base ({reason.rstrip('.')}), and an "
        "export holds nothing but those. Tune an adapter that can, such as a plain LoRA or DoRA."
    )


def _holds(folder: Path, *names: str) -> bool:
    return any((folder / name).exists() for name in names)


def _add_small_files(folder: Path, adapter: Path, checkpoint: Path) -> None:
    source = adapter if _holds(adapter, *_TOKENIZERS) else checkpoint
    tokenizer = tokenizer_files.load(source)
    if source != adapter and _holds(adapter, _TEMPLATE):
        tokenizer.chat_template = (adapter / _TEMPLATE).read_text(encoding="utf-8")
    elif not tokenizer.chat_template and _holds(checkpoint, *_TOKENIZERS):
        tokenizer.chat_template = tokenizer_files.load(checkpoint).chat_template
    huggingface.save_tokenizer(folder, source, tokenizer)
    settings = generation_config.read(
        adapter if _holds(adapter, generation_config.FILE) else checkpoint
    )
    # It has learnt to end its replies as its own tokenizer and template do.
    settings = generation_config.with_stops(settings, tokenizer, learns=True)
    artifacts.write_json(folder / generation_config.FILE, settings)
    huggingface.make_portable(folder, checkpoint)
