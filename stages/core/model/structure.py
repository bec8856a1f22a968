"""Tells from a model's structure alone what part each of its weights plays."""

import re

from torch import nn
from transformers import PreTrainedModel

from stages.core.model import blocks, loading
from stages.core.model.experts import Experts

_GATE_RATIO = 16  # A state's gate has at most one output for so many inputs.


def routed(block: nn.Module) -> dict[str, nn.Linear]:
    """Returns the block's linear layers that belong to experts, and so see only some tokens."""
    lists = tuple(
        f"{n}." for n, module in block.named_modules() if isinstance(module, nn.ModuleList)
    )
    return {n: module for n, module in blocks.linear_layers(block).items() if n.startswith(lists)}


def dense(block: nn.Module) -> dict[str, nn.Linear]:
    """Returns the block's linear layers that see every token."""
    experts = routed(block)
    return {n: module for n, module in blocks.linear_layers(block).items() if n not in experts}


def kind_and_number(name: str) -> tuple[str, int]:
    """Returns `mlp.experts.*.up_proj` and 3 for `mlp.experts.3.up_proj`. Its last number counts."""
    match = re.fullmatch(r"(.*\.)(\d+)(\..*|)", name)
    return (f"{match[1]}*{match[3]}", int(match[2])) if match else (name, 0)


def is_expert(name: str) -> bool:
    """Whether the weight of that name is numbered within its block."""
    return sum(map(str.isdigit, name.split("."))) > 1


def gates(model: nn.Module) -> set[str]:
    """Returns the names of the linear layers' weights that choose experts or steer a state.

    They are small, and an error in them changes which way a token takes.
    """
    names = set()
    for prefix, block in blocks.find(model).items():
        experts = routed(block)
        count = len({kind_and_number(name)[1] for name in experts})
        for name, layer in dense(block).items():
            branch = block.get_submodule(child := name.partition(".")[0])
            routes = any(expert.startswith(f"{child}.") for expert in experts)
            routes |= len(blocks.linear_layers(branch)) == 1
            steers = has_state(branch) and layer.out_features * _GATE_RATIO <= layer.in_features
            if steers or (count and routes and layer.out_features in (1, count)):
                names.add(f"{prefix}.{name}.weight")
    return names


def unusual_traits(model: PreTrainedModel) -> list[str]:
    """Returns how the model differs from a dense one for text, each as the end of a sentence."""
    traits = {
        "has experts": has_experts(model),
        "has state-space layers": has_state(model),
        "is multimodal": loading.is_multimodal(model.config),
    }
    return [name for name, holds in traits.items() if holds]


def has_experts(model: nn.Module) -> bool:
    """Whether any block has experts."""
    return any(routed(block) for block in blocks.find(model).values())


def expert_stacks(block: nn.Module) -> dict[str, Experts]:
    """Returns the block's modules of experts by their names."""
    return {name: module for name, module in block.named_modules() if isinstance(module, Experts)}


def unknown_experts(model: nn.Module) -> str | None:
    """Returns the name of a module with experts that `experts.split` does not know, if any."""
    for prefix, block in blocks.find(model).items():
        for name, module in block.named_modules(prefix=prefix):
            stacks = any(weight.ndim == 3 for weight in module.parameters(recurse=False))
            lists = isinstance(module, nn.ModuleList) and not isinstance(module, Experts)
            if (stacks and hasattr(module, "num_experts")) or (
                lists and blocks.linear_layers(module)
            ):
                return str(name)
    return None


def has_state(module: nn.Module) -> bool:
    """Whether it mixes tokens by a convolution, as state-space and linear attention layers do."""
    return any(isinstance(layer, nn.Conv1d) for layer in module.modules())


def norms(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the layers that hold only vectors, by their names."""
    leaves = ((name, layer) for name, layer in model.named_modules() if not list(layer.children()))
    return {name: layer for name, layer in leaves if {w.ndim for w in layer.parameters()} == {1}}


def tunable(model: PreTrainedModel) -> set[str]:
    """Returns the names of the weights of linear layers, embeddings and norms.

    An export has these as constants that can be replaced. Tracing folds the others, such as a
    state's decay, into what it computes from them.
    """
    norm_layers = norms(model)
    return {
        key
        for name, layer in model.named_modules()
        if name in norm_layers or isinstance(layer, nn.Linear | nn.Embedding)
        for key, _ in layer.named_parameters(name, recurse=False)
    }
