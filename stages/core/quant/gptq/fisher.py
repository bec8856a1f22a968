"""Measures how much the model's predictions depend on each linear layer's outputs.

A random gradient whose covariance is the Fisher information of the predictions, and so the
curvature of the KL divergence, is sent back through the float model one block at a time.
"""

from collections.abc import Collection, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import tqdm

from stages.core.model import blocks, devices, spilling, streaming, structure
from stages.core.model.heads import Head
from stages.core.model.spilling import Spill
from stages.core.quant.gptq import hessian
from stages.core.quant.gptq.recorder import Recorder

_CHUNK_ELEMENTS = {"cpu": 2**23, "cuda": 2**27}
_SHORT = 256
_HEAD = "sensitivity.head.safetensors"


@dataclass(frozen=True)
class Sensitivity:
    """The statistics of the gradient at one layer's outputs."""

    tokens: Tensor  # the gradient's squared length at each position of each batch; 0 on padding
    outputs: Tensor  # its second moment, [outputs, outputs]


def measure(stack: blocks.Stack, head: Head, folder: Path, seed: int = 0) -> None:
    """Leaves a file for each block and one for the head in `folder`, going on from what is there.

    The work is done where `head` is. Hidden states and gradients pass from block to block in bf16,
    which halves the disk space and is much finer than these estimates. Some CPUs also use it
    for the products.
    """
    spill, count = Spill(folder, head.weight.device), len(stack.blocks)
    left = sum(not has_block(folder, block.name) for block in stack.blocks)
    gradients = spill.restore(f"gradients.{left}")
    with devices.tensor_cores():
        if left and not gradients:
            found = _at_the_end(stack, head, _forward(stack, spill), folder, seed)
            gradients, left = spill.store(f"gradients.{count}", found), count
        spill.remove(f"inputs.{count}")

        numbers = range(left)[::-1]
        for number in tqdm(
            numbers, desc="sensitivity: backward", unit="block", initial=count - left, total=count
        ):
            inputs = spill.restore(f"inputs.{number}") if number else stack.inputs
            gradients = _backward(
                stack.blocks[number], inputs, gradients, spill, f"gradients.{number}"
            )
            spill.remove(f"inputs.{number}")
            spill.remove(f"gradients.{number + 1}")
    for number in range(count + 1):  # An interrupted run may have left more than the last.
        spill.remove(f"inputs.{number}")
        spill.remove(f"gradients.{number}")


def has_block(folder: Path, block: str) -> bool:
    """Whether `measure` has finished the block of that name. It does the first one last."""
    return _file(folder, block).exists()


def read(folder: Path, block: blocks.Block, layers: Collection[str]) -> dict[str, Sensitivity]:
    """Returns what `measure` found for these dense layers of the block, in bf16."""
    found = stored(folder, block.name)
    return {
        name: Sensitivity(found[f"{name}/tokens"], hessian.from_triangle(found[f"{name}/outputs"]))
        for name in layers
        if f"{name}/outputs" in found
    }


def stored(folder: Path, block: str) -> dict[str, Tensor]:
    """Returns maps of all that `Recorder.results` gave for the block of that name."""
    return load_file(_file(folder, block))


def head_inputs(folder: Path) -> tuple[Tensor, int]:
    """Returns the second moment of the head's inputs, and the number of scored tokens."""
    found = load_file(folder / _HEAD)
    return found["inputs"], int(found["count"])


def fisher_gradient(hidden: Tensor, head: Head) -> Tensor:
    """Returns a gradient at `hidden` whose part at the logits has the covariance `diag(p) - p·pᵀ`.

    The gradient for a sampled label has that covariance too, but far heavier tails. The products
    are in the dtype of the head's weight.
    """
    chunk = max(1, _CHUNK_ELEMENTS[hidden.device.type] // len(head.weight))
    gradients = []
    for rows in hidden.detach().split(chunk):
        linear = rows.to(head.weight.dtype) @ head.weight.T
        with torch.enable_grad():
            logits = head.transformed(linear.requires_grad_())
        p = logits.softmax(-1)
        # Each row's signs are a window on one sequence, which is much cheaper to draw.
        signs = torch.randn(sum(p.shape)).sign().to(p).as_strided(p.shape, (1, 1))
        noise = p.sqrt().mul_(signs)
        noise.addcmul_(p, noise.sum(-1, keepdim=True), value=-1)
        gradients.append(torch.autograd.grad(logits, linear, noise)[0] @ head.weight)
    return torch.cat(gradients).to(hidden.dtype)


def _forward(stack: blocks.Stack, spill: Spill) -> list[Tensor]:
    """Stores each later block's inputs, and returns the last block's outputs."""
    count = len(stack.blocks)
    done = next((n for n in range(count) if not spill.restore(f"inputs.{n + 1}")), count)
    stream = spill.restore(f"inputs.{done}") if done else stack.inputs
    for number in tqdm(
        range(done, count), desc="sensitivity: forward", unit="block", initial=done, total=count
    ):
        block = stack.blocks[number]
        module = streaming.copy_of(block.module, spill.device)
        for layer in structure.dense(module).values():
            layer.weight.data = devices.autocast_weight(layer.weight.data)
        pairs = zip(block.calls, stream, strict=True)
        outputs = (call(module, spill.use(hidden)).bfloat16() for call, hidden in pairs)
        with devices.cpu_autocast(spill.device):
            stream = spill.store(f"inputs.{number + 1}", outputs)
    return stream


def _at_the_end(
    stack: blocks.Stack, head: Head, outputs: list[Tensor], folder: Path, seed: int
) -> Iterator[Tensor]:
    """Yields the random gradient at each of the last block's `outputs`. Writes the head's file."""
    device = head.weight.device
    head = replace(head, weight=head.weight.to(devices.autocast_dtype(device)))
    moment, count = hessian.SecondMoment(head.weight.shape[1], device), 0
    for batch, output in enumerate(outputs):
        torch.manual_seed(int(np.random.SeedSequence([seed, batch]).generate_state(1)[0]))
        last = output.cpu().float().requires_grad_()
        with torch.enable_grad():
            hidden = stack.finish(batch, last)
        moment.add(given := hidden.detach().to(device))
        count += len(given)
        yield torch.autograd.grad(hidden, last, fisher_gradient(given, head).cpu())[0].bfloat16()
    spilling.write(folder / _HEAD, {"inputs": moment.total(), "count": torch.tensor(count)})


def _backward(
    block: blocks.Block, inputs: list[Tensor], gradients: list[Tensor], spill: Spill, name: str
) -> list[Tensor]:
    """Writes the block's file. Returns the gradients at its inputs, stored under `name`."""
    module = streaming.copy_of(block.module, spill.device)
    recorder = Recorder(module, spill.device)

    def passed_back(call: blocks.Call, given: Tensor, gradient: Tensor) -> Tensor:
        hidden = spill.use(given).requires_grad_()
        # On a CPU, the fused attention's backward pass is the slower one for short sequences.
        short = spill.device.type == "cpu" and hidden.shape[1] <= _SHORT
        attention = sdpa_kernel(SDPBackend.MATH) if short else nullcontext()
        with (
            torch.enable_grad(),
            devices.cpu_autocast(spill.device),
            attention,
            recorder.watching(),
        ):
            output = call(module, hidden)
        return recorder.backpropagate(hidden, output, spill.use(gradient)).bfloat16()

    earlier = spill.store(name, map(passed_back, block.calls, inputs, gradients))
    spilling.write(_file(spill.folder, block.name), recorder.results())
    return earlier


def _file(folder: Path, block: str) -> Path:
    return folder / f"sensitivity.{block}.safetensors"
