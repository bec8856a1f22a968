"""The teacher artifact: its last hidden state at each scored position, and its head."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel

from stages.core import artifacts, batches, heads, models
from stages.core.errors import UserError
from stages.core.examples import Examples, write_header

_HEAD = "head.safetensors"


@dataclass(frozen=True)
class Targets:
    hidden: NDArray[np.float16]  # [positions, width], memory-mapped
    offsets: NDArray[np.int64]  # example i has the rows [offsets[i], offsets[i + 1])

    def of(self, batch: batches.Batch) -> Tensor:
        rows = [self.hidden[self.offsets[i] : self.offsets[i + 1]] for i in batch.indices]
        return batches.send(np.concatenate(rows), batch.tokens.device)


@torch.no_grad()
def write(
    folder: Path, teacher: PreTrainedModel, parts: dict[str, Examples], batch_size: int
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    head = heads.of_model(teacher, batches.collate(parts["train"], [0], teacher.device))
    heads.save(head, folder / _HEAD)
    shapes = {part: (int(e.scored.sum()), head.weight.shape[1]) for part, e in parts.items()}
    for part, examples in parts.items():
        offsets, everything = examples.scored_offsets(), range(len(examples))
        # Writing to the file, unlike through a memory map, keeps no finished rows in memory.
        with (
            (folder / f"{part}.npy").open("wb") as file,
            tqdm(total=len(examples), desc=f"teacher: {part}", unit="seq") as progress,
        ):
            write_header(file, "<f2", shapes[part])
            start = file.tell()
            for batch in batches.by_length(examples, everything, batch_size, teacher.device):
                hidden = _half(models.hidden_states(teacher, batch))
                for index in batch.indices:
                    rows, hidden = np.split(hidden, [offsets[index + 1] - offsets[index]])
                    file.seek(start + int(offsets[index]) * rows.shape[1] * rows.itemsize)
                    file.write(rows.tobytes())
                progress.update(len(batch.indices))
    artifacts.write_manifest(folder, shapes=shapes)


def _half(hidden: Tensor) -> NDArray[np.float16]:
    half = hidden.half().cpu()
    if not half.isfinite().all():
        raise UserError(
            "the teacher's hidden states are not finite in fp16, in which they are stored. "
            "Check the model's weights, or choose another model."
        )
    return half.numpy()


def read(folder: Path, part: str, examples: Examples) -> Targets:
    offsets = examples.scored_offsets()
    if artifacts.read_manifest(folder)["shapes"][part][0] != offsets[-1]:
        raise UserError(f"{folder} was made from other tokens. Run `dvc repro` to remake it.")
    return Targets(np.load(folder / f"{part}.npy", mmap_mode="r"), offsets)


def read_head(folder: Path, device: torch.device) -> heads.Head:
    return heads.load(folder / _HEAD, device)
