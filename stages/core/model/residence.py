"""Keeps one block's weights on the device, or ready on the host to be copied there at each use."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache
from transformers.integrations.moe import grouped_mm_experts_forward

from stages.core.model import devices, experts, onednn, spilling
from stages.core.model.devices import Placement

# Weights that differ from the checkpoint's, by name. Each is computed when it is needed.
Replacements = Mapping[str, Callable[[], Tensor]]
GROUPED_ALIGNMENT = 8  # Torch multiplies experts together only if this divides their sizes.


def placed_bytes(weights: Iterable[Tensor], where: Placement) -> int:
    """Returns what these weights take on the device."""
    return sum(weight.numel() * _dtype(weight, where).itemsize for weight in weights)


def _dtype(weight: Tensor, where: Placement) -> torch.dtype:
    return where.dtype if weight.is_floating_point() and not weight.requires_grad else weight.dtype


def movable(block: nn.Module) -> list[nn.Parameter]:
    """Returns the weights that are streamed if the block is: its frozen matrices."""
    return [weight for weight in block.parameters() if weight.ndim > 1 and not weight.requires_grad]


def make_resident(weight: Tensor, where: Placement) -> None:
    """Moves a weight to the device. It crosses in the narrower of its two dtypes."""
    dtype = _dtype(weight, where)
    narrow = weight.data.to(dtype) if dtype.itemsize < weight.dtype.itemsize else weight.data
    weight.data = narrow.to(where.device).to(dtype)


def compute(
    weights: Mapping[str, Tensor],
    replacements: Replacements,
    where: Placement,
    narrow: bool = False,
) -> None:
    """Computes those that have a replacement, side by side, and leaves them on the host."""
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

    def compute_one(name: str) -> None:
        with torch.no_grad(), torch.cuda.device(gpu):  # Each thread has its own of these.
            weight = replacements[name]().to(_dtype(weights[name], where)).cpu()
            is_wide = narrow and weight.dtype == torch.float32 and not weights[name].requires_grad
            weights[name].data = devices.lossless_half(weight) if is_wide else weight

    names = [name for name in weights if name in replacements]
    with ThreadPoolExecutor(threads := torch.get_num_threads()) as pool:
        list((pool.map if threads > 1 else map)(compute_one, names))


def place_block(
    block: nn.Module,
    name: str,
    replacements: Replacements,
    where: Placement,
    host: spilling.Spill | None,
) -> None:
    """Makes the block resident, or with `host` streamed from there."""
    mapped = {weight.data_ptr() for weight in block.parameters()}
    compute(dict(block.named_parameters(name)), replacements, where, narrow=host is not None)
    if where.device.type == "cuda" and _has_plain_experts(block):
        # Stacking is faster on the device, but for a moment takes three times the memory there.
        if not host and 3 * placed_bytes(block.parameters(), where) <= devices.free_bytes(
            where.device
        ):
            for weight in block.parameters():
                make_resident(weight, where)
        _stack_experts(block)
    streamed = set(movable(block)) if host else set()
    for weight in block.parameters():
        if host and weight in streamed:
            weight.data = _waiting(weight.data, weight.data_ptr() in mapped, where, host)
        else:
            make_resident(weight, where)
    if host:
        block.forward = StreamedForward(block, where)


def _waiting(weight: Tensor, is_mapped: bool, where: Placement, host: spilling.Spill) -> Tensor:
    """Returns a streamed weight as it waits for its turn: pinned, or else in memory or a file."""
    total, available = devices.host_memory()
    if where.device.type == "cuda" and available - 2 * weight.nbytes > total / 2:
        return weight.cpu().contiguous().pin_memory()
    return weight if is_mapped else host.keep(weight)


def _has_plain_experts(block: nn.Module) -> bool:
    stacks = [module for module in block.modules() if isinstance(module, experts.Experts)]
    leaves = [layer for stack in stacks for expert in stack for layer in expert.children()]
    if any(stack.roundings for stack in stacks):  # Transformers' own module would not round.
        return False
    return bool(leaves) and all(
        type(layer) is onednn.Linear
        and not any(weight.requires_grad for weight in layer.parameters())
        and not any(size % GROUPED_ALIGNMENT for size in layer.weight.shape)
        for layer in leaves
    )


def _stack_experts(block: nn.Module) -> None:
    natives = [module.native for module in block.modules() if isinstance(module, experts.Experts)]
    experts.join(block)
    for native in natives:  # Left to choose, `generate` would copy the weights for each token.
        native.forward = partial(grouped_mm_experts_forward, native)


class StreamedForward:
    """A block's `forward`, during which copies on the device stand in for its weights."""

    def __init__(self, block: nn.Module, where: Placement) -> None:
        self._block, self._forward, self._where = block, block.forward, where
        streamed = set(movable(block))
        self._slots = [
            (module, key, weight)
            for module in block.modules()
            for key, weight in module.named_parameters(recurse=False)
            if weight in streamed
        ]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Autograd would hold every block's copies, so the backward pass brings them again."""
        is_repeated = self._block.training and getattr(self._block, "gradient_checkpointing", False)
        has_cache = any(isinstance(value, Cache) for value in (*args, *kwargs.values()))
        if torch.is_grad_enabled() and not (is_repeated or has_cache):
            return checkpoint(partial(self._run, **kwargs), *args, use_reentrant=False)
        return self._run(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            for module, key, weight in self._slots:
                moved = devices.moved(weight.data, self._where.device).to(
                    _dtype(weight, self._where)
                )
                module._parameters[key] = nn.Parameter(moved, requires_grad=False)
            return self._forward(*args, **kwargs)
        finally:
            for module, key, weight in self._slots:
                module._parameters[key] = weight
