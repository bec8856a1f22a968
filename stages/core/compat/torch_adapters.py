"""Adapters for released functions that need torch."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.base.errors import UserError
from stages.core.model import blocks
from stages.core.model.heads import Head
from stages.core.model.spilling import Spill
from stages.core.quant.gptq import fisher, hessian, ldlq, sequential
from stages.core.quant.grids import Rounded
from stages.core.quant.layouts import Layout
from stages.core.rotation import fusion
from stages.core.train import chunked_loss, objectives


class Feedback(hessian.LDL):
    """`LDL`, with its triangular factor under its released name."""

    def __init__(self, order: Tensor, mixing: Tensor, pivots: Tensor) -> None:
        super().__init__(order, mixing, pivots)

    @property
    def mixing(self) -> Tensor:
        """The unit upper triangular factor."""
        return self.upper


def feedback(moment: Tensor, damping: float, urgency: Tensor | None = None) -> Feedback:
    """Returns the LDL factors of `moment`."""
    factors = hessian.ldl(moment, damping, urgency)
    return Feedback(factors.order, factors.upper, factors.pivots)


@contextmanager
def grouped_decoding() -> Iterator[None]:
    """Does nothing: it changed only the speed, and generation now sets it for its own model."""
    yield


def checkpointable_blocks(model: PreTrainedModel, purpose: str) -> list[nn.Module]:
    """Returns the model's blocks. `purpose` ends the error if it has none."""
    if not (found := blocks.find_all(model)):
        raise UserError(f"{model.config.model_type} models have no blocks {purpose}")
    return list(found.values())


def summed_kl(
    hidden: Tensor, head: Head, teacher_hidden: Tensor, teacher_head: Head, chunk: int
) -> Tensor:
    """Returns KL(teacher ‖ student), summed over positions."""
    loss = objectives.kl_divergence(teacher_hidden, teacher_head, 1.0)
    return chunked_loss.summed(hidden, head, loss, chunk)


def quantize(
    stack: blocks.Stack, head: Head, layouts: dict[str, Layout], scratch: Path | None
) -> dict[str, Rounded]:
    """Returns GPTQ's result for all blocks at once."""
    rounded: dict[str, Rounded] = {}
    schemes = {name: one.scheme for name, one in layouts.items() if one.trainable}
    seed = int(torch.randint(2**31, ()))
    with tempfile.TemporaryDirectory(dir=scratch) as work:
        spill = Spill(Path(work), head.weight.device)
        fisher.measure(stack, head, Path(work), seed)
        sequential.round_blocks(
            stack, Path(work), schemes, {}, spill, lambda _, one: rounded.update(one.matrices)
        )
    return rounded


def round_layer(weight: Tensor, layout: Layout, inputs: hessian.LDL, gradients: Tensor) -> Rounded:
    """Returns the codes and grid of `weight`, given the moment of its outputs' gradients."""
    outputs = hessian.ldl(gradients.to(weight), 0.3, weight.square().mean(1))
    return ldlq.round_layers([weight], layout.scheme, inputs, [outputs])[0]


def take(folder: Path, block: blocks.Block, device: torch.device) -> dict[str, fisher.Sensitivity]:
    """Returns the block's sensitivities in fp32 on `device`, and deletes their file."""
    found = {
        name: fisher.Sensitivity(*(t.to(device, torch.float32) for t in (one.tokens, one.outputs)))
        for name, one in fisher.read(folder, block).items()
    }
    fisher.remove(folder, block)
    return found


@torch.no_grad()
def check(
    model: PreTrainedModel, matrices: fusion.Matrices, tokens: Tensor, device: torch.device
) -> float:
    """Rotates a model in memory, and returns the relative error of its logits."""
    inputs = {"input_ids": tokens[:, : fusion.CHECKED_TOKENS], "use_cache": False}
    expected = model(**inputs).logits
    fusion.fuse(model, matrices, device)
    return fusion.require_same_logits(model, model(**inputs).logits, expected)
