"""The teacher artifact: its last hidden state at each scored position, and its head."""

import fcntl
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel

from stages.core.base import artifacts
from stages.core.base.errors import UserError
from stages.core.data import batches
from stages.core.data.examples import Examples, write_header
from stages.core.distributed import fsdp
from stages.core.distributed.ranks import ALONE, Ranks
from stages.core.model import forward, heads

_HEAD = "head.safetensors"


@dataclass(frozen=True)
class HiddenStates:
    """A model's last hidden states at the scored positions of some examples."""

    hidden: NDArray[np.float16]  # [positions, width], memory-mapped
    offsets: NDArray[np.int64]  # example i has the rows [offsets[i], offsets[i + 1])

    def of(self, batch: batches.Batch) -> Tensor:
        """Returns the batch's rows, [positions, width], on its device."""
        rows = [self.hidden[self.offsets[i] : self.offsets[i + 1]] for i in batch.indices]
        return batches.to_device(np.concatenate(rows), batch.tokens.device)


@torch.no_grad()
def write(
    folder: Path,
    teacher: PreTrainedModel,
    parts: dict[str, Examples],
    batch_size: int,
    ranks: Ranks = ALONE,
) -> None:
    """Each rank runs its share of the examples, and writes their rows into the same files."""

    def save_head(model: PreTrainedModel) -> int:
        head = heads.verified(model, batches.collate(next(iter(parts.values())), [0], model.device))
        if ranks.leads:
            artifacts.clear(folder)
            heads.save(head, folder / _HEAD)
        return head.weight.shape[1]

    width = fsdp.run(teacher, save_head)
    shapes = {part: (int(examples.scored.sum()), width) for part, examples in parts.items()}
    for part, examples in parts.items():
        path = folder / f"{part}.npy"
        if ranks.leads:
            with path.open("wb") as file:
                write_header(file, "<f2", shapes[part])
        start = ranks.broadcast(path.stat().st_size if ranks.leads else 0)
        _write_rows(path, start, teacher, examples, batch_size, ranks)
    ranks.barrier()
    if ranks.leads:
        artifacts.write_manifest(folder, shapes=shapes)


def _write_rows(
    path: Path, start: int, teacher: PreTrainedModel, examples: Examples, size: int, ranks: Ranks
) -> None:
    offsets, everything = examples.scored_offsets(), range(len(examples))
    share = batches.for_rank(examples, everything, size, teacher.device, ranks.index, ranks.count)
    own, title = len(everything[:: ranks.count]), f"teacher: {path.stem}"
    # Writing to the file, unlike through a memory map, keeps no finished rows in memory.
    with (
        path.open("r+b") as file,
        tqdm(total=own, desc=title, unit="seq", disable=not ranks.leads) as progress,
    ):
        for batch, counts in share:
            hidden = _half(fsdp.run(teacher, forward.hidden_states, batch))
            if ranks.count > 1:  # On NFS, only a lock keeps machines off each other's pages.
                fcntl.lockf(file, fcntl.LOCK_EX)
            for index in batch.indices if counts else ():
                rows, hidden = np.split(hidden, [offsets[index + 1] - offsets[index]])
                file.seek(start + int(offsets[index]) * rows.shape[1] * rows.itemsize)
                file.write(rows.tobytes())
            file.flush()
            if ranks.count > 1:
                fcntl.lockf(file, fcntl.LOCK_UN)
            progress.update(len(batch.indices))


def _half(hidden: Tensor) -> NDArray[np.float16]:
    half = hidden.half().cpu()
    if not half.isfinite().all():
        raise UserError(
            "the teacher's hidden states are not finite in fp16, in which they are stored. "
            "Check the model's weights, or choose another model."
        )
    return half.numpy()


def read(folder: Path, part: str, examples: Examples) -> HiddenStates:
    """Returns a part's hidden states, or refuses those of other examples."""
    offsets = examples.scored_offsets()
    if artifacts.read_manifest(folder)["shapes"][part][0] != offsets[-1]:
        raise UserError(f"{folder} was made from other tokens. Run `dvc repro` to remake it.")
    return HiddenStates(np.load(folder / f"{part}.npy", mmap_mode="r"), offsets)


def read_head(folder: Path, device: torch.device) -> heads.Head:
    """Returns the head that turns them into logits."""
    return heads.load(folder / _HEAD, device)
