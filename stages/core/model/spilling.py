"""Keeps activations in the fastest memory that has room, and saves them now and then."""

import time
import uuid
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from stages.core.model import devices
from stages.core.pipeline import artifacts, resuming

HOST_SHARE = 1 / 2  # of its memory may be in use, by whatever process
SAVE_SECONDS = 120
_MOST_HALVINGS = 10

T = TypeVar("T")


class Spill:
    """A tensor that it returns may be anywhere, and may move. `use` makes it ready to compute."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self.device, self._saved_at = folder, device, time.monotonic()
        self.halvings = 0  # how often the work in hand has been halved, for lack of memory
        self._limit = 0  # bytes that may stay on a GPU
        self._kept = weakref.WeakValueDictionary[int, Tensor]()
        self._on_gpu = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()  # their bytes
        self._writing: Future[None] | None = None

    def reserve(self, working_bytes: int) -> None:
        """Gives activations what a GPU has left beside that working set. Until then, none."""
        if self.device.type == "cuda":
            self._settle(self._gpu_bytes() + devices.free_bytes(self.device) - working_bytes)

    def room(self, device: torch.device) -> int:
        """Returns how many more bytes `keep` would put in that device's memory."""
        if device.type == "cuda":
            return self._limit - self._gpu_bytes()
        total, available = devices.host_memory()
        return max(0, int(HOST_SHARE * total) - (total - available))

    def use(self, tensor: Tensor) -> Tensor:
        """Returns a copy on the device, in fp32."""
        return devices.moved(tensor, self.device).to(torch.float32, copy=True)

    def keep(self, tensor: Tensor) -> Tensor:
        """Returns it on the GPU, or else on the host, or else as a map of a file with no name."""
        if self.device.type != "cuda":
            return self._off_device(tensor)
        kept = self._placed(tensor).detach()
        self._kept[id(kept)] = kept
        return kept

    def within_memory(self, work: Callable[[], T], halve: Callable[[], None]) -> T:
        """Returns `work()`, which must be safe to repeat.

        While the GPU runs out of memory, activations leave it: half of them, and then all. After
        that, `halve` is called to make the batches smaller.
        """
        has_shed = False
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if self.halvings == _MOST_HALVINGS:
                    raise
            devices.free_memory()  # Only here has the error let go of the failed work's tensors.
            if self._limit:
                self._settle(0 if has_shed else self._gpu_bytes() // 2)
                has_shed = True
            else:
                self.halvings += 1
                halve()

    def write_behind(self, file: Path, tensors: dict[str, Tensor]) -> None:
        """Does as `write`, but a GPU goes on meanwhile. `wait` makes sure of the file."""
        self.wait()
        if self.device.type != "cuda":
            return write(file, tensors)
        writer = ThreadPoolExecutor(1)
        self._writing = writer.submit(write, file, devices.on_host(tensors))
        return writer.shutdown(wait=False)

    def wait(self) -> None:
        """Returns once the file of `write_behind` is on disk, or raises what went wrong."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _gpu_bytes(self) -> int:
        return sum(self._on_gpu.values())

    def _settle(self, limit: int) -> None:
        """Moves what is kept to suit a new limit. What is on the GPU, and small, comes first."""
        self._limit = max(0, limit)
        self._on_gpu.clear()
        for kept in sorted(self._kept.values(), key=lambda tensor: (tensor.is_cpu, tensor.numel())):
            kept.data = self._placed(kept.data)

    def _placed(self, tensor: Tensor) -> Tensor:
        if not 0 < tensor.nbytes <= self.room(self.device):
            return self._off_device(tensor)
        placed = devices.moved(tensor, self.device)
        self._on_gpu[placed.untyped_storage()] = placed.untyped_storage().nbytes()
        return placed

    def _off_device(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes <= self.room(devices.CPU.device):
            return tensor.cpu()
        file = self.folder / f".{uuid.uuid4().hex}"
        try:
            save_file({"values": tensor.contiguous().cpu()}, file)
            return load_file(file)["values"]
        finally:
            file.unlink(missing_ok=True)

    def save_if_due(self, kind: str, number: int, *streams: list[Tensor]) -> bool:
        """Puts the streams on disk, all or none, if the last time was long enough ago."""
        if time.monotonic() - self._saved_at < SAVE_SECONDS:
            return False
        self.wait()
        self.remove(kind, number)
        artifacts.clear(draft := self.folder / f".{kind}.{number}")
        for batch, tensors in enumerate(zip(*streams, strict=True)):
            write(draft / f"{batch:06}.safetensors", {str(n): t for n, t in enumerate(tensors)})
        draft.rename(self.folder / f"{kind}.{number}")
        self._saved_at = time.monotonic()
        return True

    def saved(self, kind: str) -> list[int]:
        """Returns the numbers under which streams of that kind are on disk, in order."""
        return sorted(int(folder.suffix[1:]) for folder in self.folder.glob(f"{kind}.*"))

    def restore(self, kind: str, number: int) -> list[list[Tensor]]:
        """Returns maps of the streams that were saved."""
        batches = [load_file(file) for file in sorted((self.folder / f"{kind}.{number}").iterdir())]
        return [[batch[key] for batch in batches] for key in sorted(batches[0])]

    def remove(self, kind: str, *numbers: int) -> None:
        """Deletes what was saved under these numbers."""
        for number in numbers:
            resuming.discard(self.folder / f"{kind}.{number}")


def write(file: Path, tensors: dict[str, Tensor]) -> None:
    """Writes a safetensors file, which appears only once it is whole on disk."""
    with artifacts.replacing(file) as target:
        save_file(devices.on_host(tensors), target)


def drop_if_damaged(work: Path) -> None:
    """Empties a folder of working files if one is damaged, and says if the work goes on from it."""
    files = list(work.rglob("*.safetensors"))
    try:
        for file in files:
            safe_open(file, "pt")
    except SafetensorError:
        print(f"warning: {file} is truncated or damaged, so the work starts from its beginning")
        artifacts.clear(work)
    else:
        if files:
            print(f"resuming from the working files in {work}")
