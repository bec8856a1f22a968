"""Measures how much the model's predictions depend on each linear layer's outputs.

A random gradient whose covariance is the Fisher information of the predictions, and so the
curvature of the KL divergence, is sent back through the float model one block at a time.
"""

import copy
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm import tqdm

from stages.core.base.errors import UserError, first_line
from stages.core.model import blocks
from stages.core.model.heads import Head
from stages.core.quant.gptq.hessian import SecondMoment

_CHUNK_ELEMENTS = 2**23


@dataclass(frozen=True)
class Sensitivity:
    """The statistics of the gradient at one layer's outputs."""

    tokens: Tensor  # the gradient's squared length at each position of each batch; 0 on padding
    outputs: Tensor  # its second moment, [outputs, outputs]


def measure(stack: blocks.Stack, head: Head, folder: Path) -> None:
    """Leaves a file for each block in `folder`. The work is done where `head` is."""
    device = head.weight.device
    stream = [hidden.to(device) for hidden in stack.inputs]
    for block in tqdm(stack.blocks, desc="gptq: forward", unit="block"):
        _save({str(i): hidden for i, hidden in enumerate(stream)}, folder / f"{block.name}.inputs")
        module = copy.deepcopy(block.module).to(device)
        stream = [call(module, hidden) for call, hidden in zip(block.calls, stream, strict=True)]

    for index, output in enumerate(stream):
        last = output.cpu().requires_grad_()
        with torch.enable_grad():
            hidden = stack.finish(index, last)
        gradient = fisher_gradient(hidden.detach().to(device), head)
        stream[index] = torch.autograd.grad(hidden, last, gradient.cpu())[0].to(device)

    for block in tqdm(stack.blocks[::-1], desc="gptq: backward", unit="block"):
        inputs = _take(folder / f"{block.name}.inputs", device)
        found = _backward(block, [inputs[str(i)] for i in range(len(stream))], stream)
        _save(found, folder / block.name)


def take(folder: Path, block: blocks.Block, device: torch.device) -> dict[str, Sensitivity]:
    """What `measure` found for the block's layers. Its file is deleted."""
    found = _take(folder / block.name, device)
    names = {key.rpartition("/")[0] for key in found}
    return {n: Sensitivity(found[f"{n}/tokens"], found[f"{n}/outputs"]) for n in names}


def fisher_gradient(hidden: Tensor, head: Head) -> Tensor:
    """Returns a gradient at `hidden` whose part at the logits has the covariance `diag(p) - p·pᵀ`.

    The gradient for a sampled label has that covariance too, but far heavier tails.
    """
    chunk = max(1, _CHUNK_ELEMENTS // len(head.weight))
    gradients = []
    for rows in hidden.split(chunk):
        leaf = rows.detach().requires_grad_()
        with torch.enable_grad():
            logits = head(leaf)
        p = logits.softmax(-1)
        # Each row's signs are a window on one sequence, which is much cheaper to draw.
        signs = torch.randn(sum(p.shape)).sign().to(p.device).as_strided(p.shape, (1, 1))
        noise = p.sqrt().mul_(signs)
        noise.addcmul_(p, noise.sum(-1, keepdim=True), value=-1)
        gradients += torch.autograd.grad(logits, leaf, noise)
    return torch.cat(gradients)


def _backward(block: blocks.Block, inputs: list[Tensor], stream: list[Tensor]) -> dict[str, Tensor]:
    """Turns `stream`, the gradients at the block's outputs, into those at its inputs."""
    device = stream[0].device
    module = copy.deepcopy(block.module).to(device)
    layers = blocks.linear_layers(module)
    moments = {name: SecondMoment(layer.out_features, device) for name, layer in layers.items()}
    lengths: dict[str, list[Tensor]] = {}

    def record(name: str, gradient: Tensor) -> None:
        rows = gradient.flatten(0, -2)
        squared = torch.linalg.vector_norm(rows, dim=-1).square()
        lengths.setdefault(name, []).append(squared)
        # Untamed, the few longest gradients would make up most of the sum.
        moments[name].add(rows * squared.clamp(min=1e-30)[:, None] ** -0.25)

    def see(name: str, _: Tensor | None, output: Tensor) -> None:
        output.register_hook(lambda gradient: record(name, gradient))

    with blocks.forward_hooks(layers, see), torch.enable_grad():
        for index, (call, hidden) in enumerate(zip(block.calls, inputs, strict=True)):
            output = call(module, hidden.requires_grad_())
            stream[index] = torch.autograd.grad(output, hidden, stream[index])[0]
    found = {f"{name}/tokens": torch.cat(parts) for name, parts in lengths.items()}
    return found | {f"{name}/outputs": moments[name].total() for name in lengths}


def _save(tensors: dict[str, Tensor], file: Path) -> None:
    """In bf16, which halves the disk space and is much finer than these estimates."""
    try:
        save_file({key: one.bfloat16().contiguous().cpu() for key, one in tensors.items()}, file)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"cannot write GPTQ's working files in {file.parent} ({first_line(error)}). "
            "Free some disk space, or lower compress.calibration_samples."
        ) from error


def _take(file: Path, device: torch.device) -> dict[str, Tensor]:
    tensors = {key: one.to(device, torch.float32) for key, one in load_file(file).items()}
    file.unlink()
    return tensors
