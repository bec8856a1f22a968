"""The tensors that a checkpoint holds in float: towers, embeddings, routers, norms and so on."""

from collections.abc import Container, Mapping

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from stages.core.formats.compressed_tensors import families
from stages.core.formats.compressed_tensors.families import Family
from stages.core.model import experts, loading


def of_text(model: PreTrainedModel, rounded: Container[str]) -> dict[str, Tensor]:
    """Returns the language model's tensors that have no codes. A tied head is not among them."""
    state, towers = model.state_dict(), tuple(f"{name}." for name in loading.towers(model))
    if model.get_output_embeddings().weight is model.get_input_embeddings().weight:
        del state[loading.head_name(model)]
    return {n: w for n, w in state.items() if n not in rounded and not n.startswith(towers)}


def of_towers(model: PreTrainedModel) -> dict[str, Tensor]:
    """Returns the tensors for images and sound, under the names that the files give them."""
    towers = tuple(f"{name}." for name in loading.towers(model))
    state = {name: w for name, w in model.state_dict().items() if name.startswith(towers)}
    family = families.of(model.config)
    return {family.stored_name(n): w for n, w in revert_weight_conversion(model, state).items()}


def dtype_for(name: str, original: Tensor, family: Family) -> torch.dtype:
    """Returns the dtype that the weight came in, or fp16 for a matrix in fp32.

    Transformers does not cast what it has to rename, so that must have the model's own dtype.
    """
    narrows = original.ndim > 1 and original.dtype == torch.float32
    return torch.float16 if narrows and family.stored_name(name) == name else original.dtype


def stacked(
    model: PreTrainedModel, tensors: Mapping[str, Tensor], family: Family
) -> dict[str, Tensor]:
    """Returns `tensors` with the experts among them in stacks, as the files hold them."""
    tensors = dict(tensors)
    for prefix, _, key, names in experts.stacks(model):
        if names[0][0] in tensors:
            rows = experts.joined([tensors.pop(name) for parts in names for name in parts])
            stack = torch.unflatten(rows, 0, (len(names), -1))
            tensors[f"{prefix}.{key}"] = stack.mT if family.transposes_stacks else stack
    return tensors


def read(model: PreTrainedModel, stored: Mapping[str, Tensor], family: Family) -> dict[str, Tensor]:
    """Returns those of the model's weights that are among the `stored`, by its own names."""
    names = {
        name: family.stored_name(name) for name, _ in model.named_parameters(remove_duplicate=False)
    }
    weights = {name: stored[key] for name, key in names.items() if key in stored}
    for prefix, _, key, by_expert in experts.stacks(model):
        if (stack := stored.get(family.stored_name(f"{prefix}.{key}"))) is not None:
            matrices = stack.mT if family.transposes_stacks else stack
            for parts, matrix in zip(by_expert, matrices, strict=True):
                weights |= zip(parts, matrix.chunk(len(parts)), strict=True)
    return weights
