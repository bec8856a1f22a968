"""Measures how much the model's predictions depend on each linear layer's outputs.

A random gradient whose covariance is the Fisher information of the predictions, and so the
curvature of the KL divergence, is sent back through the float model one block at a time.
"""

import math
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import tqdm

from stages.core.model import blocks, devices, spilling, streaming, structure
from stages.core.model.heads import Head
from stages.core.model.spilling import Spill
from stages.core.quant import footprint
from stages.core.quant.gptq import hessian
from stages.core.quant.gptq.recorder import Recorder

_LABELS = 256  # of the vocabulary stand for all of it, at each position
_SHORT = 256
_TOGETHER_BYTES = 2**32
_CPU_RATE = 4e10  # weights times tokens that a few cores measure in a second
_HEAD = "sensitivity.head.safetensors"


@dataclass(frozen=True)
class Sensitivity:
    """The statistics of the gradient at one layer's outputs."""

    tokens: Tensor  # the gradient's squared length at each position of each batch; 0 on padding
    outputs: Tensor  # its second moment, [outputs, outputs], on the device


def measure(stack: blocks.Stack, head: Head, spill: Spill, seed: int = 0) -> None:
    """Leaves a file for each block and one for the head in `spill.folder`, going on from there.

    Hidden states and gradients pass from block to block in bf16, which halves their memory and is
    much finer than these estimates.
    """
    count, gradients = len(stack.blocks), list[Tensor]()
    left = 0 if has_block(spill.folder, stack.blocks[0].name) else count
    if left and (saved := spill.saved("gradients")):
        left, (gradients,) = saved[0], spill.restore("gradients", saved[0])
    spill.reserve(footprint.working_bytes(stack, spill.device, head.weight.numel()))
    streams = _Streams(stack, spill)

    def step(first: int, stop: int) -> list[Tensor]:
        chain, inputs = stack.blocks[first:stop], streams.before(first)
        if gradients:
            later = stack.rebatched(gradients, spill.keep)
            return _backward(chain, inputs, lambda batch, _: later[batch], spill)
        return _backward(chain, inputs, _End(stack, head, spill, seed), spill)

    try:
        with (
            devices.tensor_cores(),
            tqdm(desc="sensitivity: backward", total=count, initial=count - left) as progress,
        ):
            while left:
                first = left - (1 if gradients else _last_together(stack, spill.device))
                gradients = spill.within_memory(partial(step, first, left), stack.halve)
                progress.update(left - first)
                if 0 < (left := first) < count and spill.save_if_due("gradients", left, gradients):
                    spill.remove("gradients", *spill.saved("gradients")[1:])
                    spill.remove("inputs", *range(left, count + 1))
    finally:
        spill.wait()
    for kind in ("inputs", "gradients"):
        spill.remove(kind, *spill.saved(kind))


def _last_together(stack: blocks.Stack, device: torch.device) -> int:
    """Returns how many of the last blocks each batch passes at once, which spares them a pass.

    That pays on a CPU, where a small model's all fit. Nothing is saved meanwhile, so it is short.
    """
    if device.type != "cpu":
        return 0
    room = min(devices.free_bytes(device) // 2, _TOGETHER_BYTES)
    tokens, seconds = sum(batch.tokens.numel() for batch in stack.batches), 0.0
    for count, block in enumerate(reversed(stack.blocks)):
        room -= footprint.measuring_bytes(stack, block)
        seconds += tokens * sum(w.numel() for w in block.module.parameters()) / _CPU_RATE
        if room < 0 or seconds > spilling.SAVE_SECONDS:
            return count
    return len(stack.blocks)


class _Streams:
    """The blocks' inputs, which are asked for from the last to the first.

    It holds those of every so many blocks, and computes the ones between them again when their turn
    comes (Chen et al., arXiv 1604.06174). What memory the device has to spare holds more.
    """

    def __init__(self, stack: blocks.Stack, spill: Spill) -> None:
        self._stack, self._spill = stack, spill
        self._stride = footprint.checkpoint_stride(len(stack.blocks))
        self._held: dict[int, list[Tensor]] = {}
        stream_bytes = 2 * sum(hidden.numel() for hidden in stack.inputs)
        gradients, checkpoints = 2, math.ceil(len(stack.blocks) / self._stride)
        spare = spill.room(spill.device) // stream_bytes - gradients - checkpoints
        self._in_a_row = max(self._stride, spare)  # so many are held before the one asked for

    def before(self, wanted: int) -> list[Tensor]:
        """Returns the inputs of the block of that number, and forgets those of later ones."""
        stack, spill = self._stack, self._spill
        self._held = {number: held for number, held in self._held.items() if number <= wanted}
        start = max(n for n in (0, *self._held, *spill.saved("inputs")) if n <= wanted)
        stream = self._held.get(start) or (
            spill.restore("inputs", start)[0] if start else stack.inputs
        )
        stream, numbers = stack.rebatched(stream, spill.keep), range(start + 1, wanted + 1)
        for number in tqdm(numbers, "sensitivity: forward", leave=False, delay=2):
            stream = _forward(stack.blocks[number - 1], stream, spill)
            is_checkpoint = number % self._stride == 0
            if is_checkpoint or number > wanted - self._in_a_row:
                self._held[number] = stream
            if is_checkpoint:
                spill.save_if_due("inputs", number, stream)
        return stream


def has_block(folder: Path, block: str) -> bool:
    """Whether `measure` has finished the block of that name. It does the first one last."""
    return _file(folder, block).exists()


def read(
    folder: Path, block: blocks.Block, layers: Collection[str], device: torch.device
) -> dict[str, Sensitivity]:
    """Returns what `measure` found for these dense layers of the block, in bf16."""
    tensors = stored(folder, block.name)
    return {
        name: Sensitivity(
            tensors[f"{name}/tokens"],
            hessian.from_triangle(devices.moved(tensors[f"{name}/outputs"], device)),
        )
        for name in layers
        if f"{name}/outputs" in tensors
    }


def stored(folder: Path, block: str) -> dict[str, Tensor]:
    """Returns maps of all that `Recorder.results` gave for the block of that name."""
    return load_file(_file(folder, block))


def head_inputs(folder: Path) -> tuple[Tensor, int]:
    """Returns the second moment of the head's inputs, and the number of scored tokens."""
    tensors = load_file(folder / _HEAD)
    return tensors["inputs"], int(tensors["count"])


def fisher_gradient(hidden: Tensor, head: Head, draws: Tensor) -> Tensor:
    """Returns a gradient at `hidden` whose part at the logits has the covariance `diag(p) - p·pᵀ`.

    The gradient for one sampled label has that covariance too, but far heavier tails. Here the
    likely labels all count, and a priority sample (Duffield et al., 2007) stands for the others.
    `draws` are uniform between -1 and 1, one for each position and each label. A position takes
    those from its own number on. The products are in the dtype of the head's weight.
    """
    linear = hidden.to(head.weight.dtype) @ head.weight.T
    boosts = draws.abs().clamp_(min=1e-9).log_().neg_().as_strided(linear.shape, (1, 1))
    count = min(_LABELS, len(head.weight))
    priorities, labels = (head.transformed(linear) + boosts).topk(count, sorted=False)
    chosen = linear.gather(1, labels).float().requires_grad_()
    with torch.enable_grad():
        bias = None if head.bias is None else head.bias[labels]
        logits = replace(head, bias=bias).transformed(chosen)
    least = priorities.amin(-1, keepdim=True) if count < len(head.weight) else logits.detach()
    p = torch.maximum(logits.detach(), least).softmax(-1)
    noise = p.sqrt().mul_(draws.as_strided(linear.shape, (1, 1)).gather(1, labels).sign())
    noise.addcmul_(p, noise.sum(-1, keepdim=True), value=-1)
    shares = torch.autograd.grad(logits, chosen, noise)[0].to(head.weight.dtype)
    summed = torch.nn.functional.embedding_bag(
        labels, head.weight, mode="sum", per_sample_weights=shares
    )
    return summed.to(hidden.dtype)


class _End:
    """Turns each batch's last outputs into its random gradient, and then writes the head's file."""

    def __init__(self, stack: blocks.Stack, head: Head, spill: Spill, seed: int) -> None:
        self._stack, self._spill, self._count = stack, spill, 0
        device, (labels, width) = spill.device, head.weight.shape
        self._head = replace(head, weight=head.weight.to(devices.autocast_dtype(device))).to(device)
        self._chunk = max(1, (footprint.LOGITS[device.type] >> spill.halvings) // labels)
        total = sum(len(batch.scored) for batch in stack.batches)
        draws = torch.rand(total + labels, generator=torch.Generator().manual_seed(seed))
        self._draws = devices.moved(2 * draws - 1, device)
        self._moment = hessian.SecondMoment(width, device)

    def __call__(self, batch: int, output: Tensor) -> Tensor:
        last, parts = self._spill.use(output).requires_grad_(), []
        with torch.enable_grad():
            hidden = self._stack.finish(self._stack.batches[batch], last)
        self._moment.add(hidden.detach())
        for rows in hidden.detach().split(self._chunk):
            draws = self._draws[self._count :][: len(rows) + len(self._head.weight)]
            parts.append(fisher_gradient(rows, self._head, draws))
            self._count += len(rows)
        if batch + 1 == len(self._stack.batches):
            tensors = {"inputs": self._moment.total(), "count": torch.tensor(self._count)}
            self._spill.write_behind(self._spill.folder / _HEAD, tensors)
        return torch.autograd.grad(hidden, last, torch.cat(parts))[0].bfloat16()


def _copy_of(block: blocks.Block, device: torch.device) -> nn.Module:
    """Its matrices are narrowed once, and not for each batch."""
    module = streaming.copy_of(block.module, device)
    for layer in structure.dense(module).values():
        layer.weight.data = devices.autocast_weight(layer.weight.data)
    for stack in structure.expert_stacks(module).values():
        stack.lay_out(devices.autocast_dtype(device))
    return module


def _run(call: blocks.Call, module: nn.Module, hidden: Tensor) -> Tensor:
    # On a CPU, the fused attention's backward pass is the slower one for short sequences.
    is_short = hidden.is_cpu and hidden.shape[1] <= _SHORT
    attention = sdpa_kernel(SDPBackend.MATH) if is_short else nullcontext()
    with devices.autocast(hidden.device), attention:
        return call(module, hidden)


def _forward(block: blocks.Block, inputs: list[Tensor], spill: Spill) -> list[Tensor]:
    module, pairs = _copy_of(block, spill.device), zip(block.calls, inputs, strict=True)
    return [spill.keep(_run(call, module, spill.use(given)).bfloat16()) for call, given in pairs]


def _backward(
    chain: list[blocks.Block],
    inputs: list[Tensor],
    gradient_at: Callable[[int, Tensor], Tensor],
    spill: Spill,
) -> list[Tensor]:
    """Writes the files of some blocks in a row. Returns the gradients at the first one's inputs.

    `gradient_at` is given each batch's number and the last one's outputs.
    """
    modules = [_copy_of(block, spill.device) for block in chain]
    recorders = [Recorder(module, spill.device) for module in modules]

    def passed_back(batch: int, given: Tensor) -> Tensor:
        graphs = []
        for block, module, recorder in zip(chain, modules, recorders, strict=True):
            hidden = spill.use(given).requires_grad_()
            with torch.enable_grad(), recorder.watching():
                graphs.append((hidden, _run(block.calls[batch], module, hidden)))
            given = graphs[-1][1].detach().bfloat16()
        gradient = gradient_at(batch, given)
        for recorder in reversed(recorders):
            gradient = recorder.backpropagate(*graphs.pop(), spill.use(gradient)).bfloat16()
        return spill.keep(gradient)

    earlier = [passed_back(batch, given) for batch, given in enumerate(inputs)]
    for block in reversed(chain):
        spill.write_behind(_file(spill.folder, block.name), recorders.pop().results())
    return earlier


def _file(folder: Path, block: str) -> Path:
    return folder / f"sensitivity.{block}.safetensors"
