"""Plain LoRA, through PEFT."""

import re

import peft
import torch
from torch import Tensor
from transformers import PreTrainedModel

from stages.core.distributed import fsdp
from stages.core.distributed.ranks import Ranks
from stages.core.model import blocks, devices, structure
from stages.core.train.learner import Learner
from stages.core.train.trainable.full_weights import FullWeights, master_weight


def learner(
    model: PreTrainedModel, rank: int, seed: int, where: devices.Placement, ranks: Ranks
) -> Learner:
    """Takes over `model`. It tunes adapters on each linear layer but head, experts and gates."""
    torch.manual_seed(seed)
    _with_adapters(model, rank)
    return of_adapters(model, where, ranks)


def of_adapters(model: PreTrainedModel, where: devices.Placement, ranks: Ranks) -> Learner:
    """Takes over `model`, to which PEFT has added them."""
    starts = {name: ranks.rows(w.data) for name, w in model.named_parameters() if w.requires_grad}
    fsdp.place(model, where, ranks)
    masters: dict[str, Tensor] = {
        name: master_weight(start, where.device, model.get_parameter(name))
        for name, start in starts.items()
    }
    return Learner(model, FullWeights(masters, {}, {}), ranks)


@torch.no_grad()
def merged(model: PreTrainedModel, rank: int, adapters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the weights that `adapters`, the state of a `learner`, change in the fp32 `model`."""
    wrapped = _with_adapters(model, rank)
    for name, tensor in adapters.items():
        model.get_parameter(name).copy_(tensor)
    model = wrapped.merge_and_unload()
    changed = sorted({name.partition(".lora_")[0] + ".weight" for name in adapters})
    return {name: model.get_parameter(name).data for name in changed}


def _with_adapters(model: PreTrainedModel, rank: int) -> peft.PeftModel:
    """Changes `model` in place. With alpha equal to the rank, a weight is `W + B·A`."""
    spared = {name.removesuffix(".weight") for name in structure.gates(model)}
    spared |= {
        f"{p}.{n}" for p, block in blocks.find(model).items() for n in structure.routed(block)
    }
    linear, head = blocks.linear_layers(model), model.get_output_embeddings()
    names = [name for name, layer in linear.items() if name not in spared and layer is not head]
    # As a pattern, the names are taken as they are, and are not shortened to endings.
    config = peft.LoraConfig(
        r=rank, lora_alpha=rank, target_modules="|".join(map(re.escape, names))
    )
    return peft.get_peft_model(model, config).eval()
