"""Keeps activations in memory while there is room, and on disk beyond that."""

import uuid
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from stages.core.base import artifacts, resuming

HOST_BYTES = 2**30
GPU_SHARE = 1 / 3  # of its free memory


class Spill:
    """A tensor that it returns may be a map of a file. `use` makes any of them ready to compute."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self.device = folder, device
        cuda = device.type == "cuda"
        self._room = int(GPU_SHARE * torch.cuda.mem_get_info(device)[0]) if cuda else HOST_BYTES

    def use(self, tensor: Tensor) -> Tensor:
        """Returns a copy on the device, in fp32."""
        return tensor.to(self.device).to(torch.float32, copy=True)

    def keep(self, tensor: Tensor) -> Tensor:
        """Returns `tensor` if there is room for it, or else a map of a file that has no name."""
        if self._take_room(tensor):
            return tensor
        file = self.folder / f".{uuid.uuid4().hex}"
        try:
            write(file, {"values": tensor}, durable=False)
            return load_file(file)["values"]
        finally:
            file.unlink(missing_ok=True)

    def store(self, name: str, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Puts one tensor for each batch on disk, all or none, and returns them as `keep` does."""
        self.remove(name)
        draft, kept = self.folder / f".{name}", []
        artifacts.clear(draft)
        with ThreadPoolExecutor(1) as disk:  # It waits for the disk while the next is computed.
            flushes = []
            for number, tensor in enumerate(tensors):
                write(file := draft / f"{number:06}.safetensors", {"values": tensor}, durable=False)
                flushes.append(disk.submit(artifacts.flush, file))
                kept.append(tensor if self._take_room(tensor) else load_file(file)["values"])
            for flush in flushes:
                flush.result()
        draft.rename(self.folder / name)
        return kept

    def restore(self, name: str) -> list[Tensor]:
        """Returns maps of what `store` put under `name`, or [] if it has not."""
        return [load_file(file)["values"] for file in sorted((self.folder / name).glob("*"))]

    def remove(self, name: str) -> None:
        """Deletes what `store` put under `name`."""
        resuming.discard(self.folder / name)

    def _take_room(self, tensor: Tensor) -> bool:
        if fits := tensor.nbytes <= self._room:
            self._add_room(-tensor.nbytes)
            weakref.finalize(tensor, self._add_room, tensor.nbytes)
        return fits

    def _add_room(self, count: int) -> None:
        self._room += count


def write(file: Path, tensors: dict[str, Tensor], durable: bool = True) -> None:
    """Writes a safetensors file. One that is `durable` appears only once it is whole on disk."""
    on_host = {key: value.detach().contiguous().cpu() for key, value in tensors.items()}
    with artifacts.replacing(file) if durable else nullcontext(file) as target:
        save_file(on_host, target)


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
