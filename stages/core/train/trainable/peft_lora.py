"""Plain LoRA, through PEFT."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import peft
import torch
from torch import Tensor
from transformers import PreTrainedModel

from stages.core import paths
from stages.core.model import blocks, devices, structure
from stages.core.model.ranks import Ranks
from stages.core.pipeline import pins
from stages.core.train.learner import Learner
from stages.core.train.trainable import full_weights


def learner(
    model: PreTrainedModel,
    rank: int,
    seed: int,
    where: devices.Placement,
    ranks: Ranks,
    tokens: Sequence[int] = (),
    working_bytes: int | None = None,
) -> Learner:
    """Takes over `model`. It tunes adapters on each linear layer but head, experts and gates.

    It also tunes the rows of `tokens` in the embeddings and the head. With `working_bytes`, which a
    microbatch needs, the blocks that do not fit are streamed.
    """
    torch.manual_seed(seed)
    bias = model.get_output_embeddings().bias
    _with_adapters(model, rank, tokens)
    model.get_output_embeddings().bias = bias  # The loss reads it, and a wrapped head hides it.
    return full_weights.learner(model, where, ranks, working_bytes=working_bytes)


def of_adapters(model: PreTrainedModel, where: devices.Placement, ranks: Ranks) -> Learner:
    """Takes over `model`, to which PEFT has added them."""
    return full_weights.learner(model, where, ranks)


def save(
    folder: Path,
    skeleton: PreTrainedModel,
    rank: int,
    adapters: dict[str, Tensor],
    base: pins.Pin,
    tokens: Sequence[int] = (),
) -> None:
    """Stores `adapters`, the state of a `learner` of the model `base`, in PEFT's format."""
    wrapped = _with_adapters(skeleton, rank, tokens)
    config = wrapped.peft_config["default"]
    config.target_modules = sorted(wrapped.base_model.targeted_module_names)
    if base.base:  # It has learnt on top of another adapter, which PEFT would replace with it.
        config.base_model_name_or_path = paths.MERGED.as_posix()
    elif base.kind == "hub":
        config.base_model_name_or_path, config.revision = base.name, base.version
    else:  # A path from outside the pipeline's folder could name the user.
        inside = os.path.relpath(paths.locate(base.name), paths.workspace())
        outside = inside.startswith("..") and len(Path(inside).parts) > 2
        config.base_model_name_or_path = Path(inside).name if outside else inside
    named = {f"base_model.model.{name}": weight for name, weight in adapters.items()}
    wrapped.save_pretrained(str(folder), state_dict=named, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank form


def _with_adapters(model: PreTrainedModel, rank: int, tokens: Sequence[int]) -> peft.PeftModel:
    """Changes `model` in place. With alpha equal to the rank, a weight is `W + B·A`."""
    spared = {name.removesuffix(".weight") for name in structure.gates(model)}
    spared |= {
        f"{p}.{n}" for p, block in blocks.find(model).items() for n in structure.routed(block)
    }
    linear, head = blocks.linear_layers(model), model.get_output_embeddings()
    names = [name for name, layer in linear.items() if name not in spared and layer is not head]
    # As a pattern, the names are taken as they are, and are not shortened to endings.
    pattern = "|".join(map(re.escape, names))
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=rank, target_modules=pattern)
    if tokens:
        embedding = model.get_input_embeddings()
        tables = [embedding] if head.weight is embedding.weight else [embedding, head]
        config.trainable_token_indices = {
            name: list(tokens) for name, layer in model.named_modules() if layer in tables
        }
    return peft.get_peft_model(model, config).eval()
