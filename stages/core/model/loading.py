"""Loads Hugging Face language models."""

import copy
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any, cast

import accelerate
import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from stages.core.errors import UserError, first_line, needs_remote_code
from stages.core.model import experts, generation_config, weight_files
from stages.core.model.devices import CPU, Placement
from stages.core.model.weight_files import COPY_AGAIN
from stages.core.pipeline import pins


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
    """Returns the whole float language model, frozen and with dropout off.

    Each weight goes from its file straight to the device.
    """
    if where.device.type == "cpu":
        return _for_text(load_as_saved(folder, where.dtype))
    return _for_text(load_as_saved(folder, where.dtype, device_map={"": where.device}))


def load_mapped(folder: Path, towers: bool = False) -> PreTrainedModel:
    """Returns the model with each weight unrounded, in its own dtype, as a map of its file.

    It takes no memory until weights are used. It is for `streaming`, and cannot be run as it is.
    With `towers`, a multimodal model keeps its parts for images and sound.
    """
    files = weight_files.mapped(folder)
    stored = {n: w for n, w in files.items() if w.is_floating_point() and "inv_freq" not in n}
    dtype = max(stored.values(), key=torch.numel).dtype if stored else torch.float32
    apart: experts.Apart = {}
    if any(".experts." in key for key in files):
        apart = experts.swap_for_stand_ins(files, skeleton(load_config(folder)))
    model = load_as_saved(folder, dtype, **{"state_dict": files} if apart else {})
    others = {name: weight for name, weight in stored.items() if weight.dtype != dtype}
    for name in unknown(model, others):  # Such as a draft head's.
        del others[name]
    tensors = model.state_dict(keep_vars=True)
    if not others.keys() <= tensors.keys():  # Transformers has renamed them.
        model, others = load_as_saved(folder, torch.float32), {}
    for name, weight in others.items():
        tensors[name].data = weight
    _recompute_buffers(model)
    experts.split(model, apart)
    return with_linear_layers(model) if towers else _for_text(model)


def unknown(model: PreTrainedModel, names: Iterable[str]) -> list[str]:
    """Returns the names that have no place in `model`, even as Transformers respells them."""
    places, rules = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    prefix = model.base_model_prefix
    return [
        name
        for name in names
        if name not in places
        and rename_source_key(name, renamings, converters, prefix, places)[0] not in places
    ]


def _recompute_buffers(model: PreTrainedModel) -> None:
    """Gives the constants that a model computes for itself, such as Gemma's scale, in fp32."""
    saved = model.state_dict().keys()
    buffers = model.named_buffers(remove_duplicate=False)
    names = [n for n, b in buffers if n not in saved and b.dtype in (torch.bfloat16, torch.float16)]
    if names:
        with accelerate.init_empty_weights(include_buffers=False):
            empty = _auto_class(model.config).from_config(
                copy.deepcopy(model.config),
                dtype=torch.float32,
                trust_remote_code=pins.may_run_code(),
            )
        for name in names:
            model.get_buffer(name).data = empty.get_buffer(name)


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """Returns the model on the meta device: shapes without weights."""
    return _for_text(on_meta(config))


def has_transposed_layers(config: PreTrainedConfig) -> bool:
    """Whether the checkpoint holds its linear layers as GPT-2's Conv1D."""
    return any(isinstance(layer, Conv1D) for layer in on_meta(config).modules())


def on_meta(config: PreTrainedConfig) -> PreTrainedModel:
    """Returns the shapes of the model as Transformers builds it, with its towers and stacks."""
    with torch.device("meta"):
        made = _auto_class(config).from_config(config, trust_remote_code=pins.may_run_code())
    made.tie_weights()
    return made


def towers(model: PreTrainedModel) -> list[str]:
    """Returns the names of the modules that are for images and sound."""
    if not is_multimodal(model.config):
        return []
    needed = {model.get_input_embeddings(), model.get_output_embeddings()}
    children = {*model.children(), *model.base_model.children()}
    return [
        name
        for name, module in model.named_modules()
        if module in children and needed.isdisjoint(module.modules())
    ]


def _for_text(model: PreTrainedModel) -> PreTrainedModel:
    """Returns `model` with linear layers throughout, and without its towers."""
    for name in towers(model):
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, None)
    experts.split(model)
    return with_linear_layers(model)


def _auto_class(config: PreTrainedConfig) -> Any:
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def load_on_host(folder: Path, dtype: torch.dtype) -> PreTrainedModel:
    """Returns the model unrounded: in `dtype` if the files are, and otherwise in fp32.

    In the first case the weights are maps of the files, which all ranks of a machine share.
    """
    stored = {weight.dtype for weight in weight_files.mapped(folder).values()}
    narrow = stored == {torch.bfloat16}
    return load(folder, Placement(CPU.device, dtype if narrow else torch.float32))


def load_as_saved(
    folder: Path, dtype: torch.dtype, kind: Any = None, **options: Any
) -> PreTrainedModel:
    """Returns the frozen model with its own layer classes, or refuses one that lacks weights."""
    transformers.utils.logging.disable_progress_bar()
    config = load_config(folder)
    # SDPA silently leaves out the soft cap on attention scores.
    attention = (
        "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None
    )
    kind, source = kind or _auto_class(config), cast(Path | None, folder)
    if "state_dict" in options:  # Only a model's own class takes weights that are not in files.
        kind, source, options["config"] = kind._model_mapping[type(config)], None, config
    try:
        model, report = kind.from_pretrained(
            source,
            dtype=dtype,
            attn_implementation=attention,
            generation_config=GenerationConfig(**generation_config.read(folder)),
            output_loading_info=True,
            trust_remote_code=pins.may_run_code(),
            **options,
        )
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot load {folder} ({first_line(error)}). {COPY_AGAIN}") from error
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"{folder} lacks {len(missing)} weights, such as {missing[0]}. {COPY_AGAIN}"
        )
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
        model.config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = {}


def untie_if_named(model: PreTrainedModel, names: Container[str]) -> None:
    """Gives the head a weight of its own if `names`, which are to be replaced, include it."""
    if head_name(model) in names:
        untie(model)


def head_name(model: PreTrainedModel) -> str:
    """Returns the name of the head's weight, which it has even if that is tied."""
    head = model.get_output_embeddings()
    return next(f"{name}.weight" for name, layer in model.named_modules() if layer is head)


def apply_weights(model: PreTrainedModel, weights: dict[str, Tensor]) -> None:
    """Puts `weights` in place of the model's, uncopied. A head among them is no longer tied."""
    untie_if_named(model, weights)
    for name, weight in weights.items():
        model.get_parameter(name).data = weight


def is_encoder(config: PreTrainedConfig) -> bool:
    """Whether it is a masked language model, such as BERT."""
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder


def is_causal(config: PreTrainedConfig) -> bool:
    """Whether it is a decoder-only language model, perhaps one that also sees."""
    own_code = pins.may_run_code() and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    known = own_code or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or is_multimodal(config)
    return bool(known and not config.is_encoder_decoder and not is_encoder(config))


def is_multimodal(config: PreTrainedConfig) -> bool:
    """Whether it is a language model with a vision tower."""
    return hasattr(config, "vision_config") and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def context_length(config: PreTrainedConfig) -> int | None:
    """Returns the most tokens that the model takes, if its config says."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def cached_numbers(config: PreTrainedConfig) -> int:
    """Returns about the most numbers that one token takes in the KV cache."""
    text, total = config.get_text_config(), 0
    differ = getattr(text, "is_heterogeneous", False)  # as Gemma 4's blocks do
    for block in text.per_layer_config if differ else [text] * text.num_hidden_layers:
        heads = getattr(block, "num_attention_heads", None) or 1
        width = getattr(block, "head_dim", None) or block.hidden_size // heads
        total += 2 * (getattr(block, "num_key_value_heads", None) or heads) * width
    return total
