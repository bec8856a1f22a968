"""Merges rotations into a model's weights, after SpinQuant (Liu et al., arXiv 2405.16406).

R1 turns the residual stream `h` into `h·R1`, and each block's R2 does so to each of its value
heads. An RMSNorm without its weight does not notice, so the model computes what it did before.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from stages.core.model import forward, loading, streaming, tuned_float
from stages.core.model.streaming import Changes, Replacements
from stages.core.pipeline import artifacts
from stages.core.quant.rotation import hadamard, residual_roles
from stages.core.quant.rotation.residual_roles import ResidualRoles, Role

Matrices = dict[str, Tensor]  # R1 as "r1", and block N's R2 as "r2.N"
R1 = "r1"
_FILE = "rotations.safetensors"
_TOLERANCE = 1e-3
_CHECKED_TOKENS = 64


def random(wired: ResidualRoles, seed: int) -> Matrices:
    """Returns random Hadamard matrices for R1 and for each block's R2."""
    generator = torch.Generator().manual_seed(seed)
    orders = {R1: wired.width} | {f"r2.{n}": width for n, width in enumerate(wired.head_widths)}
    return {key: hadamard.random(order, generator).float() for key, order in orders.items()}


@torch.no_grad()
def take_gains(model: PreTrainedModel, wired: ResidualRoles) -> dict[str, Tensor]:
    """Returns each norm's factors on the channels in fp32, and sets the norms' own to 1."""
    gains = {}
    for name in wired.norms:
        norm = model.get_submodule(name)
        weight, norm.weight.data = norm.weight.data, torch.zeros_like(norm.weight)
        offset = float(norm(torch.ones_like(weight)).any())  # Gemma's factor is 1 + its weight.
        gains[name] = weight.float() + offset
        norm.weight.fill_(1 - offset)
    return gains


def within_block(weight: Tensor, role: Role, gains: dict[str, Tensor], given: Matrices) -> Tensor:
    """Returns `weight` in fp32, with its norm folded in and its value heads turned by R2."""
    weight = weight.float() * gains[role.norm] if role.norm else weight.float()
    if role.block is None:
        return weight
    r2 = given[f"r2.{role.block}"]
    if not role.value_rows:
        return (weight.reshape(-1, len(r2)) @ r2).view_as(weight)
    others, values = weight.split([len(weight) - role.value_rows, role.value_rows])
    turned = r2.T @ values.reshape(len(values) // len(r2), len(r2), -1)
    return torch.cat([others, turned.view_as(values)])


def along_stream(weight: Tensor, role: Role, r1: Tensor) -> Tensor:
    """Returns `weight` with the side that touches the residual stream turned by R1."""
    return weight @ r1 if role.reads else r1.T @ weight if role.writes else weight


@torch.no_grad()
def replacements(
    model: PreTrainedModel,
    matrices: Matrices,
    device: torch.device,
    tuned: Replacements | None = None,
) -> Replacements:
    """Returns the means to compute each weight that the rotations change, in fp32 on `device`.

    The model's norms are set to factors of 1, so it is right only with these replacements.
    `tuned` matrices are rotated in place of the model's own.
    """
    wired = residual_roles.find(model)
    loading.untie(model)  # The head takes in the last norm, and the embeddings do not.
    gains = {name: gain.to(device) for name, gain in take_gains(model, wired).items()}
    matrices = {key: matrix.to(device) for key, matrix in matrices.items()}

    stored = {name: model.get_parameter(name).data.detach for name in wired.roles}
    sources = {**stored, **(tuned or {})}

    def rotated(name: str, role: Role) -> Tensor:
        inner = within_block(sources[name]().to(device), role, gains, matrices)
        return along_stream(inner, role, matrices[R1])

    turned = {name: partial(rotated, name, role) for name, role in wired.roles.items()}
    norms = {f"{n}.weight": model.get_submodule(n).weight.data.float for n in wired.norms}
    return turned | norms


def source(adapter: Path, rotation: Path, device: torch.device) -> Changes:
    """Returns what makes the checkpoint the float model to round: tuned, and then rotated."""

    def changes(model: PreTrainedModel) -> Replacements:
        tuned = tuned_float.replacements(adapter, model, device)
        if artifacts.read_manifest(rotation)["method"] == "none":
            return tuned
        return {**tuned, **replacements(model, read(rotation), device, tuned)}

    return changes


@torch.no_grad()
def check_streamed(
    checkpoint: Path, matrices: Matrices, tokens: Tensor, device: torch.device
) -> float:
    """Returns the relative error that the rotations give the logits, if that is only rounding."""
    inputs = {"input_ids": tokens[:, :_CHECKED_TOKENS], "use_cache": False}
    expected = streaming.stream(loading.load_mapped(checkpoint))(**inputs).logits
    model = loading.load_mapped(checkpoint)
    streaming.stream(model, replacements(model, matrices, device))
    logits = model(**inputs).logits
    if not (error := forward.relative_error(logits, expected)) <= _TOLERANCE:
        raise residual_roles.refusal(model, f"its logits would change (relative error {error:.2g})")
    return error


def write(folder: Path, matrices: Matrices, **notes: Any) -> None:
    """Stores the rotations."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file({key: matrix.contiguous().cpu() for key, matrix in matrices.items()}, folder / _FILE)
    artifacts.write_manifest(folder, **notes)


def read(folder: Path) -> Matrices:
    """Returns the rotations that `write` stored."""
    artifacts.read_manifest(folder)
    return load_file(folder / _FILE)
