"""Loads Hugging Face language models."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.pytorch_utils import Conv1D

from stages.core.base import pins
from stages.core.base.errors import UserError, UserText, first_line, needs_remote_code
from stages.core.model.devices import CPU, Placement


def load_config(folder: Path) -> PreTrainedConfig:
    """Returns the checkpoint's config, or refuses one that Transformers cannot read."""
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=pins.may_run_code())
    except (OSError, ValueError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise needs_remote_code("model") from error
        raise UserError(
            f"Transformers {transformers.__version__} cannot read the model in {folder} "
            f"({first_line(error)}). Choose an architecture that is built into it."
        ) from error


def load(folder: Path, where: Placement = CPU) -> PreTrainedModel:
    """Returns the float model on `where`, frozen and with dropout off."""
    return with_linear_layers(load_as_saved(folder, where.dtype)).to(where.device)


def load_on_host(folder: Path, dtype: torch.dtype) -> PreTrainedModel:
    """Returns the model unrounded: in `dtype` if the files are, and otherwise in fp32.

    In the first case the weights are maps of the files, which all ranks of a machine share.
    """
    stored = set()
    for file in folder.glob("model*.safetensors"):
        with safe_open(file, "pt") as tensors:
            names = tensors.keys()
            stored |= {tensors.get_slice(name).get_dtype() for name in names}
    return load(folder, Placement(CPU.device, dtype if stored == {"BF16"} else torch.float32))


def load_as_saved(
    folder: Path, dtype: torch.dtype, kind: Any = AutoModelForCausalLM, **options: Any
) -> PreTrainedModel:
    """Returns the frozen model with its own layer classes, or refuses one that lacks weights."""
    transformers.utils.logging.disable_progress_bar()
    config = load_config(folder)
    # SDPA silently leaves out the soft cap on attention scores.
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    advice: UserText = "Copy or download the model again."
    try:
        model, report = kind.from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation=attention,
            output_loading_info=True,
            trust_remote_code=pins.may_run_code(),
            **options,
        )
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot load {folder} ({first_line(error)}). {advice}") from error
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{folder} lacks {len(missing)} weights, such as {missing[0]}. {advice}")
    return model.eval().requires_grad_(False)


def with_linear_layers(model: PreTrainedModel) -> PreTrainedModel:
    """Replaces GPT-2's Conv1D, a Linear with its weight transposed, and returns `model`."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):
            linear = nn.Linear(layer.nx, layer.nf, device="meta")
            linear.weight = nn.Parameter(layer.weight.T.contiguous(), layer.weight.requires_grad)
            linear.bias = layer.bias
            model.set_submodule(name, linear)
    return model


def untie(model: PreTrainedModel) -> None:
    """Gives the head a weight of its own, if it shares the embeddings'."""
    head = model.get_output_embeddings()
    if head.weight is model.get_input_embeddings().weight:
        head.weight = nn.Parameter(head.weight.data.clone(), head.weight.requires_grad)
        model.config.tie_word_embeddings = False
        model.all_tied_weights_keys = {}


def is_encoder(config: PreTrainedConfig) -> bool:
    """Whether it is a masked language model, such as BERT."""
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder


def is_causal(config: PreTrainedConfig) -> bool:
    """Whether it is a decoder-only language model."""
    own_code = pins.may_run_code() and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    known = own_code or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    return bool(known and not config.is_encoder_decoder and not is_encoder(config))


def context_length(config: PreTrainedConfig) -> int | None:
    """Returns the most tokens that the model takes, if its config says."""
    return getattr(config, "max_position_embeddings", None)
