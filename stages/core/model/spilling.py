"""Keeps activations in the fastest memory that has room, and saves them now and then."""

import time
import uuid
import weakref
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from stages.core.model import devices
from stages.core.pipeline import artifacts, resuming

GPU_SHARE = 1 / 2  # of its free memory
HOST_SHARE = 1 / 2  # of its memory may be in use, by whatever process
SAVE_SECONDS = 120


class Spill:
    """A tensor that it returns may be anywhere. `use` makes any of them ready to compute."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self.device, self._saved_at = folder, device, time.monotonic()
        cuda = device.type == "cuda"
        self._room = int(GPU_SHARE * torch.cuda.mem_get_info(device)[0]) if cuda else 0

    def use(self, tensor: Tensor) -> Tensor:
        """Returns a copy on the device, in fp32."""
        return devices.moved(tensor, self.device).to(torch.float32, copy=True)

    def keep(self, tensor: Tensor) -> Tensor:
        """Returns it on the GPU, or else on the host, or else as a map of a file with no name."""
        if 0 < tensor.nbytes <= self._room:
            self._add_room(-tensor.nbytes)
            weakref.finalize(
                kept := devices.moved(tensor, self.device), self._add_room, kept.nbytes
            )
            return kept
        total, available = devices.host_memory()
        if total - available + tensor.nbytes <= HOST_SHARE * total:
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

    def _add_room(self, count: int) -> None:
        self._room += count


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
