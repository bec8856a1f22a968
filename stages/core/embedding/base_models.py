"""Loads the model that embeds, in NF4 or in float, gives it adapters, and runs it in torch."""

import re
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor, nn
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_utils import load_state_dict
from transformers.pytorch_utils import Conv1D

from stages.core.data import batches, examples
from stages.core.embedding import prompt_tokens
from stages.core.embedding.embedder import Embedder, Prompter, Vectors
from stages.core.embedding.settings import Lora
from stages.core.errors import UserError
from stages.core.model import devices, forward, loading, weight_files
from stages.core.pipeline import artifacts, pins

# Each kind of vision-language model, and its language model.
_LANGUAGE_MODELS = {"llava": "language_model", "idefics3": "text_model", "smolvlm": "text_model"}


class TorchEmbedder(Embedder):
    """The exported `Embedder`'s twin, which runs a torch model."""

    def __init__(self, model: PreTrainedModel, prompter: Prompter) -> None:
        self._model, self.prompter = model, prompter

    @torch.no_grad()
    def _embed(self, rows: list[list[int]], pixels: Vectors | None) -> Any:
        model, joined = self._model, examples.join(map(prompt_tokens.example, rows))
        batch = batches.collate(joined, range(len(rows)), model.device)
        seen = {}
        if pixels is not None:
            seen["pixel_values"] = torch.from_numpy(pixels).to(model.device, model.dtype)
        return forward.hidden_states(model, batch, **seen).float().cpu().numpy()


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """Returns the model without weights, or refuses one that this recipe cannot use."""
    if getattr(config, "quantization_config", None):
        raise UserError("the model is already quantized. Set `model` to its float original.")
    causal = loading.is_causal(config) and not hasattr(config, "vision_config")
    if not causal and config.model_type not in _LANGUAGE_MODELS:
        raise UserError(
            f"{config.model_type} models cannot be tuned here. "
            "Set `model` to a causal language model, a LLaVA or a SmolVLM."
        )
    return _on_meta(_kind(config), config)


def language_model(model: PreTrainedModel) -> PreTrainedModel:
    """Returns the stack of text blocks, without a head or a vision tower."""
    return model.base_model.get_submodule(_LANGUAGE_MODELS.get(model.config.model_type, ""))


def load(checkpoint: Path, base: str, where: devices.Placement) -> PreTrainedModel:
    """Returns a float model on the host, or on the device one whose language layers are NF4."""
    config = loading.load_config(checkpoint)
    kind = AutoModel if _lacks_head(checkpoint, config) else _kind(config)
    if base == "float":
        return loading.load_as_saved(checkpoint, where.dtype, kind)
    empty = _on_meta(kind, config)
    quantization = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=where.dtype,
        llm_int8_skip_modules=sorted(_linear(empty, empty).keys() - _language_layers(empty).keys()),
    )
    options = {"quantization_config": quantization, "device_map": {"": where.device}}
    model = loading.load_as_saved(checkpoint, where.dtype, kind, **options)
    for layer in _language_layers(model).values():
        # On some CPUs it would repack its weight for inference, in a form that has no gradient.
        layer.support_avx512bf16_for_cpu = False
    return model


def with_adapters(model: PreTrainedModel, settings: Lora) -> peft.PeftModel:
    """Adds LoRA adapters to `model` in place, and returns PEFT's wrapper."""
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=targets(model, settings.target_modules),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
    )
    return peft.get_peft_model(model, config).eval()


def targets(model: PreTrainedModel, wanted: tuple[str, ...]) -> str:
    """Returns PEFT's pattern for the layers to adapt. A vision tower's have the same last names."""
    known = sorted({name.rpartition(".")[2] for name in _language_layers(model)})
    if unknown := [name for name in wanted if name not in (*known, "all-linear")]:
        raise UserError(
            f"lora.target_modules: the language model has no {unknown[0]}. "
            f"Use all-linear, or some of {', '.join(known)}."
        )
    prefix = next(name for name, part in model.named_modules() if part is language_model(model))
    names = "|".join(known if "all-linear" in wanted else wanted)
    return rf"{re.escape(prefix and f'{prefix}.')}(.*\.)?({names})"


def write_adapter(
    folder: Path, wrapped: peft.PeftModel, weights: dict[str, Tensor], pin: pins.Pin, **notes: Any
) -> None:
    """Stores `weights`, named as in the model inside `wrapped`, in PEFT's format."""
    config = wrapped.peft_config["default"]
    config.base_model_name_or_path = pin.name if pin.kind == "hub" else Path(pin.name).name
    config.revision = pin.version if pin.kind == "hub" else None
    named = {f"base_model.model.{name}": weight for name, weight in weights.items()}
    wrapped.save_pretrained(folder, state_dict=named, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank form
    artifacts.write_manifest(folder, **notes)


def tuned(checkpoint: Path, adapter: Path, where: devices.Placement) -> PreTrainedModel:
    """Returns the model on the device, with the adapter on the base that it was tuned on."""
    model = load(checkpoint, artifacts.read_manifest(adapter)["base"], where)
    peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu").eval()
    return model.to(where.device)


def merged(checkpoint: Path, adapter: Path) -> PreTrainedModel:
    """Returns the fp32 model with the adapter merged in.

    An adapter makes up for NF4's rounding, so it is merged into the rounded weights.
    """
    model = load(checkpoint, base := artifacts.read_manifest(adapter)["base"], devices.CPU)
    if base == "nf4":
        model.dequantize()
    wrapped = peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu")
    return loading.with_linear_layers(wrapped.merge_and_unload()).eval()


def _kind(config: PreTrainedConfig) -> Any:
    sees = config.model_type in _LANGUAGE_MODELS
    return AutoModelForImageTextToText if sees else AutoModelForCausalLM


def _on_meta(kind: Any, config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"):
        return kind.from_config(config, trust_remote_code=pins.may_run_code())


def _lacks_head(checkpoint: Path, config: PreTrainedConfig) -> bool:
    """Whether it is saved as embedding models are: without the head, which no embedding needs."""
    model = skeleton(config)
    model.tie_weights()
    if model.get_output_embeddings().weight is model.get_input_embeddings().weight:
        return False
    heads = loading.head_name(model), "embed_out.weight"  # GPT-NeoX's is renamed as it loads.
    files = weight_files.find(checkpoint)
    return not any(name.endswith(heads) for file in files for name in load_state_dict(file, "meta"))


def _language_layers(model: PreTrainedModel) -> dict[str, Any]:
    return _linear(model, language_model(model))


def _linear(model: PreTrainedModel, part: nn.Module) -> dict[str, Any]:
    inside = {layer for layer in part.modules() if isinstance(layer, nn.Linear | Conv1D)}
    return {name: layer for name, layer in model.named_modules() if layer in inside}
