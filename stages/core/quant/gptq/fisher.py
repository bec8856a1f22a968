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
    outputs: Tensor  # its second moment, [outputs, outputs], on the device


def measure(stack: blocks.Stack, head: Head, folder: Path, seed: int = 0) -> None:
    """Leaves a file for each block and one for the head in `folder`, going on from what is there.

    The work is done where `head` is. Hidden states and gradients pass from block to block in bf16,
    which halves their memory and is much finer than these estimates.
    """
    spill, count = Spill(folder, head.weight.device), len(stack.blocks)
    if has_block(folder, stack.blocks[0].name):
        left, gradients = 0, []
    elif saved := spill.saved("gradients"):
        left, (gradients,) = saved[0], spill.restore("gradients", saved[0])
    else:
        left, gradients = count, []
    with devices.tensor_cores():
        inputs = _forward(stack, spill, left - bool(gradients))
        if left and not gradients:
            gradients = list(map(spill.keep, _at_the_end(stack, head, inputs.pop(), folder, seed)))
        numbers = range(left)[::-1]
        for number in tqdm(numbers, "sensitivity: backward", count, initial=count - left):
            gradients = _backward(stack.blocks[number], inputs.pop(), gradients, spill)
            if number and spill.save_if_due("gradients", number, gradients):
                spill.remove("gradients", *spill.saved("gradients")[1:])
                spill.remove("inputs", *range(number, count + 1))
    for kind in ("inputs", "gradients"):
        spill.remove(kind, *spill.saved(kind))


def has_block(folder: Path, block: str) -> bool:
    """Whether `measure` has finished the block of that name. It does the first one last."""
    return _file(folder, block).exists()


def read(
    folder: Path, block: blocks.Block, layers: Collection[str], device: torch.device
) -> dict[str, Sensitivity]:
    """Returns what `measure` found for these dense layers of the block, in bf16."""
    found = stored(folder, block.name)
    return {
        name: Sensitivity(
            found[f"{name}/tokens"],
            hessian.from_triangle(devices.moved(found[f"{name}/outputs"], device)),
        )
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


def _forward(stack: blocks.Stack, spill: Spill, count: int) -> list[list[Tensor]]:
    """Returns the first block's inputs, and the outputs of so many blocks."""
    streams, saved = [stack.inputs], spill.saved("inputs")
    for number, block in enumerate(tqdm(stack.blocks[:count], "sensitivity: forward"), 1):
        if number in saved:
            streams += spill.restore("inputs", number)
            continue
        module = streaming.copy_of(block.module, spill.device)
        for layer in structure.dense(module).values():
            layer.weight.data = devices.autocast_weight(layer.weight.data)
        with devices.autocast(spill.device):
            pairs = zip(block.calls, streams[-1], strict=True)
            streams.append([spill.keep(call(module, spill.use(h)).bfloat16()) for call, h in pairs])
        spill.save_if_due("inputs", number, streams[-1])
    return streams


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
    block: blocks.Block, inputs: list[Tensor], gradients: list[Tensor], spill: Spill
) -> list[Tensor]:
    """Writes the block's file. Returns the gradients at its inputs."""
    module = streaming.copy_of(block.module, spill.device)
    recorder = Recorder(module, spill.device)

    def passed_back(call: blocks.Call, given: Tensor, gradient: Tensor) -> Tensor:
        hidden = spill.use(given).requires_grad_()
        # On a CPU, the fused attention's backward pass is the slower one for short sequences.
        short = spill.device.type == "cpu" and hidden.shape[1] <= _SHORT
        attention = sdpa_kernel(SDPBackend.MATH) if short else nullcontext()
        with (
            torch.enable_grad(),
            devices.autocast(spill.device),
            attention,
            recorder.watching(),
        ):
            output = call(module, hidden)
        return recorder.backpropagate(hidden, output, spill.use(gradient)).bfloat16()

    earlier = list(map(spill.keep, map(passed_back, block.calls, inputs, gradients)))
    spilling.write(_file(spill.folder, block.name), recorder.results())
    return earlier


def _file(folder: Path, block: str) -> Path:
    return folder / f"sensitivity.{block}.safetensors"
