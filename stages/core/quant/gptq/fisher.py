"""Measures how much the model's predictions depend on each linear layer's outputs.

A random gradient whose covariance is the Fisher information of the predictions, and so the
curvature of the KL divergence, is sent back through the float model one block at a time.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from tqdm import tqdm

from stages.core.model import blocks, devices, spilling, streaming, structure
from stages.core.model.heads import Head
from stages.core.model.spilling import Spill
from stages.core.quant.gptq.hessian import SecondMoment

_CHUNK_ELEMENTS = 2**23


@dataclass(frozen=True)
class Sensitivity:
    """The statistics of the gradient at one layer's outputs."""

    tokens: Tensor  # the gradient's squared length at each position of each batch; 0 on padding
    outputs: Tensor  # its second moment, [outputs, outputs]


def measure(stack: blocks.Stack, head: Head, folder: Path, seed: int = 0) -> None:
    """Leaves a file for each block in `folder`, going on from what is there already.

    The work is done where `head` is. Hidden states and gradients pass from block to block in bf16,
    which halves the disk space and is much finer than these estimates. Some CPUs also use it
    for the products.
    """
    spill, count = Spill(folder, head.weight.device), len(stack.blocks)
    left = sum(not _file(folder, block).exists() for block in stack.blocks)
    gradients = spill.restore(f"gradients.{left}")
    if left and not gradients:
        outputs = _forward(stack, spill)
        found = (_at_the_end(stack, head, i, one, seed) for i, one in enumerate(outputs))
        gradients, left = spill.store(f"gradients.{count}", found), count
        del outputs
    spill.remove(f"inputs.{count}")

    numbers = range(left)[::-1]
    for number in tqdm(
        numbers, desc="gptq: backward", unit="block", initial=count - left, total=count
    ):
        inputs = spill.restore(f"inputs.{number}") if number else stack.inputs
        gradients = _backward(stack.blocks[number], inputs, gradients, spill, f"gradients.{number}")
        spill.remove(f"inputs.{number}")
        spill.remove(f"gradients.{number + 1}")
    spill.remove("gradients.0")


def read(folder: Path, block: blocks.Block) -> dict[str, Sensitivity]:
    """Returns what `measure` found for the block's layers, as maps of its file, in bf16."""
    found = load_file(_file(folder, block))
    names = {key.rpartition("/")[0] for key in found}
    return {n: Sensitivity(found[f"{n}/tokens"], found[f"{n}/outputs"]) for n in names}


def remove(folder: Path, block: blocks.Block) -> None:
    """Deletes the block's file."""
    _file(folder, block).unlink(missing_ok=True)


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


def _forward(stack: blocks.Stack, spill: Spill) -> list[Tensor]:
    """Stores each later block's inputs, and returns the last block's outputs."""
    count = len(stack.blocks)
    done = next((n for n in range(count) if not spill.restore(f"inputs.{n + 1}")), count)
    stream = spill.restore(f"inputs.{done}") if done else stack.inputs
    for number in tqdm(
        range(done, count), desc="gptq: forward", unit="block", initial=done, total=count
    ):
        block = stack.blocks[number]
        module = streaming.copy_of(block.module, spill.device)
        pairs = zip(block.calls, stream, strict=True)
        outputs = (call(module, spill.use(hidden)).bfloat16() for call, hidden in pairs)
        with devices.rough_products(spill.device):
            stream = spill.store(f"inputs.{number + 1}", outputs)
    return stream


def _at_the_end(stack: blocks.Stack, head: Head, batch: int, output: Tensor, seed: int) -> Tensor:
    """Returns the random gradient at the last block's `output`, [batch, length, width]."""
    torch.manual_seed(int(np.random.SeedSequence([seed, batch]).generate_state(1)[0]))
    last = output.cpu().float().requires_grad_()
    with torch.enable_grad():
        hidden = stack.finish(batch, last)
    gradient = fisher_gradient(hidden.detach().to(head.weight.device), head)
    return torch.autograd.grad(hidden, last, gradient.cpu())[0].bfloat16()


def _backward(
    block: blocks.Block, inputs: list[Tensor], gradients: list[Tensor], spill: Spill, name: str
) -> list[Tensor]:
    """Writes the block's file. Returns the gradients at its inputs, stored under `name`."""
    module = streaming.copy_of(block.module, spill.device)
    layers = structure.dense(module)
    moments = {key: SecondMoment(one.out_features, spill.device) for key, one in layers.items()}
    lengths: dict[str, list[Tensor]] = {}

    def record(layer: str, gradient: Tensor) -> None:
        rows = gradient.flatten(0, -2)
        squared = torch.linalg.vector_norm(rows, dim=-1, dtype=torch.float32).square()
        lengths.setdefault(layer, []).append(squared)
        # Untamed, the few longest gradients would make up most of the sum.
        moments[layer].add(rows * (squared.clamp(min=1e-30)[:, None] ** -0.25).to(rows.dtype))

    def see(layer: str, _: Tensor | None, output: Tensor) -> None:
        output.register_hook(lambda gradient: record(layer, gradient))

    @torch.enable_grad()
    def passed_back(call: blocks.Call, given: Tensor, gradient: Tensor) -> Tensor:
        hidden = spill.use(given).requires_grad_()
        with devices.rough_products(spill.device):
            output = call(module, hidden)
        return torch.autograd.grad(output, hidden, spill.use(gradient))[0].bfloat16()

    with blocks.forward_hooks(layers, see):
        earlier = spill.store(name, map(passed_back, block.calls, inputs, gradients))
    found = {f"{layer}/tokens": torch.cat(parts).bfloat16() for layer, parts in lengths.items()}
    found |= {f"{layer}/outputs": moments.pop(layer).total().bfloat16() for layer in lengths}
    spilling.write(_file(spill.folder, block), found)
    return earlier


def _file(folder: Path, block: blocks.Block) -> Path:
    return folder / f"sensitivity.{block.name}.safetensors"
