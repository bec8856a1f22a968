"""Chooses the device and dtype to compute in, and manages their memory."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import Tensor

from stages.core.errors import UserError
from stages.core.pipeline.sections import Runtime

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
_MOST_PINNED = 2**29  # bytes of one tensor, since torch keeps pinned memory for good
_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Placement:
    """Where a model computes, and in which dtype."""

    device: torch.device
    dtype: torch.dtype


CPU = Placement(torch.device("cpu"), torch.float32)


def placement(runtime: Runtime) -> Placement:
    """Resolves `runtime`: `auto` is CUDA with bf16 where there are such, else the CPU with fp32."""
    cuda = runtime.device != "cpu" and torch.cuda.is_available()
    if runtime.device != "cpu" and not cuda and (gpus := torch.cuda.device_count()):
        raise UserError(
            f"this machine has {gpus} GPU{'s' * (gpus > 1)} that torch cannot use. It was built "
            f"for CUDA {torch.version.cuda}, so the NVIDIA driver is probably too old: "
            "`nvidia-smi` must show at least that CUDA version. Upgrade the driver, install a "
            "build of torch for your CUDA version, or set runtime.device to cpu."
        )
    if cuda:  # cuDNN's attention builds a plan for each new shape, and batches here vary.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if runtime.device == "cuda" and not cuda:
        raise UserError(
            "runtime.device is cuda, but torch sees no GPU. "
            "Check the driver and CUDA_VISIBLE_DEVICES, or set runtime.device to auto."
        )
    fast_bf16 = cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    bf16 = runtime.dtype == "bf16" or (runtime.dtype == "auto" and fast_bf16)
    return Placement(
        torch.device("cuda" if cuda else "cpu"), torch.bfloat16 if bf16 else torch.float32
    )


@contextmanager
def tensor_cores() -> Iterator[None]:
    """Lets a GPU multiply fp32 matrices as TF32. It has no effect on a CPU."""
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def autocast(device: torch.device) -> torch.autocast:
    """Returns a context that multiplies in bf16, on a device that has instructions for it."""
    return torch.autocast(device.type, torch.bfloat16, autocast_dtype(device) == torch.bfloat16)


def autocast_dtype(device: torch.device) -> torch.dtype:
    """Returns the dtype in which `autocast` multiplies."""
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        fast = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if fast else torch.float32


def autocast_weight(weight: Tensor) -> Tensor:
    """Returns a linear layer's weight as `autocast` takes it fastest: on a CPU, by columns."""
    narrow = weight.to(autocast_dtype(weight.device))
    return narrow if narrow is weight or not weight.is_cpu else narrow.T.contiguous().T


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns it on `device`. A copy to a GPU is pinned, so the host does not wait for it."""
    if tensor.is_cpu and device.type == "cuda" and tensor.nbytes <= _MOST_PINNED:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def on_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns them on the host, which waits for a GPU only once."""
    copies = {
        key: tensor.detach().contiguous().to("cpu", non_blocking=tensor.nbytes <= _MOST_PINNED)
        for key, tensor in tensors.items()
    }
    if any(tensor.is_cuda for tensor in tensors.values()):
        torch.cuda.synchronize()
    return copies


def host_memory() -> tuple[int, int]:
    """Returns the total and the available bytes of the machine, or of a container within it."""
    memory = psutil.virtual_memory()
    limit = (_CGROUP / "memory.max").read_text() if (_CGROUP / "memory.max").exists() else ""
    if not limit.strip().isdigit() or int(limit) > memory.total:
        return memory.total, memory.available
    stat = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
    used = int(stat["anon"]) + int(stat.get("shmem", 0))  # Pinned memory may count as shared.
    return int(limit), min(memory.available, int(limit) - used)


def free_bytes(device: torch.device) -> int:
    """Returns how much more this process can allocate there, with what torch holds unused."""
    if device.type != "cuda":
        return host_memory()[1]
    (free, total), used = torch.cuda.mem_get_info(device), torch.cuda.memory_allocated(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
    return min(free + torch.cuda.memory_reserved(device), allowed) - used


def lossless_half(tensor: Tensor) -> Tensor:
    """Returns a copy in 16 bits if that loses nothing, as with most checkpoints; else a clone."""
    for dtype in (torch.bfloat16, torch.float16) if tensor.dtype != torch.bfloat16 else ():
        narrow = tensor.to(dtype, copy=True)
        if torch.equal(narrow.to(tensor.dtype), tensor):
            return narrow
    return tensor.clone()


def free_memory() -> None:
    """Frees a model that its hooks hold in cycles, since later work fills a GPU's free memory."""
    gc.collect()
    torch.cuda.empty_cache()


def keep_freed_memory() -> None:
    """Has glibc's allocator keep freed memory for the rest of the process.

    By default it hands each large block back to the kernel, which must then zero every page again.
    Training frees and allocates the same gradients and logits in every step.
    """
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_gaps() -> None:
    """Hands back the pages that `keep_freed_memory` has kept.

    Sequences of ever new lengths leave gaps that no later one fits, gigabytes of them in each step.
    """
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
