"""Rotations as what is tuned: each is its start times the Cayley map of a skew-symmetric matrix."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.model import devices, fsdp, loading
from stages.core.model.ranks import Ranks, Shared
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.rotation import fusion, low_bit_forward, residual_roles
from stages.core.quant.rotation.fusion import R1, Matrices
from stages.core.train.learner import Learner, Named

# For the embeddings and the head, whose rows are as long after any rotation.
_EIGHT_BITS = partial(low_bit_forward.fake_quantize, bits=8)


def learner(
    model: PreTrainedModel,
    start: Matrices,
    round_matrix: Callable[[Tensor], Tensor],
    where: devices.Placement,
    ranks: Ranks,
) -> Learner:
    """Takes over `model`, and returns a learner that runs it on rotated and rounded weights."""
    loading.untie(model)
    tuned = Rotations(model, start, round_matrix, where.device, ranks)
    fsdp.place(model, where, ranks)
    return Learner(model, tuned, ranks)


class Rotations:
    """The `Parametrization` whose tuned tensors are the angles of R1 and of each R2."""

    def __init__(
        self,
        model: PreTrainedModel,
        start: Matrices,
        round_matrix: Callable[[Tensor], Tensor],
        device: torch.device,
        ranks: Ranks,
    ) -> None:
        wired = residual_roles.find(model)
        self._roles, self._ranks = wired.roles, ranks
        self._gains = {n: g.to(device) for n, g in fusion.take_gains(model, wired).items()}
        self._start = {key: matrix.to(device) for key, matrix in start.items()}
        self._angles = {key: nn.Parameter(torch.zeros_like(m)) for key, m in self._start.items()}
        self._shared = Shared(list(self._angles.values()), ranks)
        self._sources: dict[str, tuple[Tensor, int]] = {}  # own rows, and how many there are in all
        self._rounders: dict[str, Callable[[Tensor], Tensor]] = {}
        eight_bit = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        for name in wired.roles:
            weight = model.get_parameter(name).requires_grad_()
            self._sources[name] = (
                devices.lossless_half(ranks.rows(weight.data)).to(device),
                len(weight),
            )
            if any(weight is table for table in eight_bit):
                self._rounders[name] = _EIGHT_BITS
            elif weight.ndim == 2:
                self._rounders[name] = round_matrix

    def weights(self) -> Iterator[Named]:
        self._shared.gather()
        matrices = self._matrices()
        for name, role in self._roles.items():
            whole = fusion.along_stream(self._within_block(name, matrices), role, matrices[R1])
            rows = self._ranks.rows(whole)
            yield name, self._rounders[name](rows) if name in self._rounders else rows

    @torch.enable_grad()
    def backpropagate(self, gradients: Iterable[Named]) -> None:
        """Works weight by weight, so that one weight's graph exists at a time."""
        matrices = self._matrices()
        leaves = {
            key: matrix.detach().requires_grad_(key != R1) for key, matrix in matrices.items()
        }
        r1, for_r1 = leaves[R1], torch.zeros_like(matrices[R1])
        for name, rows in gradients:
            role, inner = self._roles[name], self._within_block(name, leaves)
            gradient = rows.float()
            if self._rounders.get(name, _EIGHT_BITS) is not _EIGHT_BITS:
                turned = self._ranks.rows(fusion.along_stream(inner.detach(), role, r1))
                turned.requires_grad_()
                (gradient,) = torch.autograd.grad(self._rounders[name](turned), turned, gradient)
            if self._ranks.sharded:  # The other ranks add what comes through their rows.
                local, gradient = gradient, torch.zeros_like(inner)
                self._ranks.rows(gradient).copy_(local)
            plain, flat = (part.detach().view(len(part), -1) for part in (inner, gradient))
            if role.reads or role.writes:
                for_r1.addmm_(*((plain.T, flat) if role.reads else (plain, flat.T)))
            if inner.requires_grad:
                inner.backward(fusion.along_stream(gradient, role, r1.T))
        of_matrices = [for_r1 if key == R1 else leaf.grad for key, leaf in leaves.items()]
        torch.autograd.backward(list(matrices.values()), of_matrices)
        self._shared.scatter_gradients()

    def parameter_groups(self, lr: float, scale_lr: float) -> list[dict[str, Any]]:
        return [{"params": self._shared.parts, "lr": lr}]

    def state(self) -> QuantizedModel:
        return QuantizedModel(
            weights={k: self._ranks.rows(m).cpu() for k, m in self._matrices().items()}
        )

    def _matrices(self) -> Matrices:
        return {key: _cayley_map(self._start[key], angles) for key, angles in self._angles.items()}

    def _within_block(self, name: str, matrices: Matrices) -> Tensor:
        whole = self._ranks.whole(*self._sources[name])
        return fusion.within_block(whole, self._roles[name], self._gains, matrices)


def _cayley_map(start: Tensor, angles: Tensor) -> Tensor:
    """In fp64, so that it is orthogonal to the last digit of fp32 whatever the angles."""
    skew = (angles - angles.T).double() / 2
    identity = torch.eye(len(skew), dtype=skew.dtype, device=skew.device)
    turn: Tensor = torch.linalg.solve(identity - skew, identity + skew)
    return (start.double() @ turn).float().contiguous()
