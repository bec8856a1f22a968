"""The teacher artifact: its last hidden state at each scored position, and its head."""

import fcntl
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel

from stages.core.data import batches
from stages.core.data.examples import Examples, write_header
from stages.core.errors import UserError
from stages.core.model import batching, forward, fsdp, heads, streaming
from stages.core.model.batching import BatchSize
from stages.core.model.devices import Placement
from stages.core.model.ranks import ALONE, Ranks
from stages.core.pipeline import artifacts, resuming

_HEAD = "head.safetensors"


@dataclass(frozen=True)
class HiddenStates:
    """A model's last hidden states at the scored positions of some examples."""

    hidden: NDArray[np.floating]  # [positions, width], memory-mapped
    offsets: NDArray[np.int64]  # example i has the rows [offsets[i], offsets[i + 1])

    def of(self, batch: batches.Batch) -> Tensor:
        """Returns the batch's rows, [positions, width], on its device."""
        rows = [self.hidden[self.offsets[i] : self.offsets[i + 1]] for i in batch.indices]
        return batches.to_device(np.concatenate(rows), batch.tokens.device)


def working_bytes(teacher: PreTrainedModel, where: Placement, parts: Iterable[Examples]) -> int:
    """Returns the memory that `streaming.place` is to leave free for `write` on these parts."""
    tokens = max(map(longest, parts), default=0)
    least = tokens * batching.activation_bytes(teacher.config, where.dtype)
    return streaming.working_set(teacher, where, least)


@torch.no_grad()
def write(
    folder: Path,
    teacher: PreTrainedModel,
    parts: dict[str, Examples],
    batch_size: BatchSize = "auto",
    ranks: Ranks = ALONE,
    progress: Path | None = None,
    dtype: torch.dtype = torch.float16,
    **notes: Any,
) -> None:
    """Stores the head and the hidden states. Each rank writes its rows into the same files.

    With `progress`, a folder for marks on the finished examples, it goes on from an earlier call.
    Unless `batch_size` is a number, a batch has as many tokens as fit. Either is halved if need be.
    """

    def save_head(model: PreTrainedModel) -> int:
        first = batches.collate(next(iter(parts.values())), [0], model.device)
        head = heads.verified(model, first, widened=False)
        if ranks.leads:
            if not progress:
                artifacts.clear(folder)
            with artifacts.replacing(folder / _HEAD) as draft:
                heads.save(head, draft)
        return head.weight.shape[1]

    width = fsdp.run(teacher, save_head)
    shapes = {part: (int(examples.scored.sum()), width) for part, examples in parts.items()}
    for part, examples in parts.items():
        path, marks = folder / f"{part}.npy", progress and progress / f"{part}.done"
        header = io.BytesIO()
        write_header(header, f"<f{dtype.itemsize}", shapes[part])
        if ranks.leads and not (marks and marks.exists() and path.exists()):
            path.write_bytes(header.getvalue())
            if marks:
                with artifacts.replacing(marks) as draft:
                    draft.write_bytes(bytes(len(examples)))
        ranks.barrier()
        _write_rows(_Rows(path, header.tell(), dtype, marks), teacher, examples, batch_size, ranks)
    ranks.barrier()
    if ranks.leads:
        artifacts.write_manifest(folder, shapes=shapes, **notes)


@dataclass(frozen=True)
class _Rows:
    path: Path
    start: int  # the length of the file's header
    dtype: torch.dtype
    marks: Path | None  # a byte for each example, which is 1 once its rows are on disk


def longest(examples: Examples) -> int:
    """Returns the most tokens in one of them."""
    return max((len(examples[index].tokens) for index in range(len(examples))), default=1)


def _share(
    teacher: PreTrainedModel, examples: Examples, size: BatchSize, ranks: Ranks
) -> tuple[Iterator[tuple[batches.Batch, bool]], int]:
    """Returns this rank's batches, each with whether it counts, and the most tokens in one."""
    device, length = teacher.device, longest(examples)
    if not isinstance(size, int):
        tokens = batching.tokens_that_fit(teacher)
        if ranks.count == 1:
            return ((b, True) for b in batches.by_tokens(examples, tokens, device)), tokens
        size = ranks.broadcast(max(1, tokens // length))
    share = batches.for_rank(examples, range(len(examples)), size, device, ranks.index, ranks.count)
    return share, size * length


def _in_pieces(
    teacher: PreTrainedModel,
    examples: Examples,
    batch: batches.Batch,
    dtype: torch.dtype,
    tokens: int,
) -> NDArray[Any]:
    """Returns the batch's hidden states, from passes over at most so many tokens."""
    size = max(1, tokens // batch.tokens.shape[1])
    is_whole = size >= len(batch.indices)
    pieces = (
        [batch] if is_whole else batches.in_order(examples, batch.indices, size, teacher.device)
    )
    return np.concatenate(
        [_stored(fsdp.run(teacher, forward.hidden_states, piece), dtype) for piece in pieces]
    )


def _write_rows(
    target: _Rows,
    teacher: PreTrainedModel,
    examples: Examples,
    size: BatchSize,
    ranks: Ranks,
) -> None:
    offsets = examples.scored_offsets()
    done = target.marks.read_bytes() if target.marks else bytes(len(examples))
    share, tokens = _share(teacher, examples, size, ranks)
    halving = batching.Halving(tokens, "tokens")
    locks = ranks.count > 1  # On NFS, only a lock keeps machines off each other's pages.
    title = f"hidden states: {target.path.stem}"
    # Writing to the file, unlike through a memory map, keeps no finished rows in memory.
    with (
        target.path.open("r+b") as file,
        tqdm(
            total=len(done), initial=sum(done), desc=title, unit="seq", disable=not ranks.leads
        ) as progress,
    ):
        for batch, counts in share:
            wanted = counts and not all(done[index] for index in batch.indices)
            if not (ranks.any(wanted)[0] if ranks.sharded else wanted):  # Shards run in lockstep.
                continue
            attempt = partial(_in_pieces, teacher, examples, batch, target.dtype)
            hidden = attempt(tokens) if ranks.sharded else halving.run(attempt)
            locks = locks and _lock(file)
            for index in batch.indices if wanted else ():
                rows, hidden = np.split(hidden, [offsets[index + 1] - offsets[index]])
                file.seek(target.start + int(offsets[index]) * rows.shape[1] * rows.itemsize)
                file.write(rows.tobytes())
            file.flush()
            if wanted and target.marks:
                os.fsync(file.fileno())
                _mark(target.marks, batch.indices)
            if locks:
                fcntl.lockf(file, fcntl.LOCK_UN)
            progress.update(min(ranks.count * len(batch.indices), len(done) - progress.n))


def _lock(file: IO[bytes]) -> bool:
    """Waits for the file's lock. Returns whether there is one, which one machine can do without."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX)
    except OSError as error:
        if not resuming.lacks_locks(error):
            raise
        if os.environ.get("LOCAL_WORLD_SIZE") != os.environ.get("WORLD_SIZE"):
            raise UserError(
                f"the file system of {file.name} has no locks, so several machines would overwrite "
                "each other's rows. Run `dvc repro teacher` on one of them."
            ) from error
        print(f"the file system of {file.name} has no locks, which is safe on one machine")
        return False
    return True


def _mark(marks: Path, indices: Sequence[int]) -> None:
    with marks.open("r+b") as file:
        for index in indices:
            file.seek(index)
            file.write(b"\1")


def _stored(hidden: Tensor, dtype: torch.dtype) -> NDArray[Any]:
    narrow = hidden.to(dtype).cpu()
    if not narrow.isfinite().all():
        raise UserError(
            f"the hidden states are not finite in fp{8 * dtype.itemsize}, as they are stored. "
            "Check the model's weights, or choose another model."
        )
    return narrow.numpy()


def read(folder: Path, part: str, examples: Examples) -> HiddenStates:
    """Returns a part's hidden states, or refuses those of other examples."""
    offsets = examples.scored_offsets()
    if artifacts.read_manifest(folder)["shapes"][part][0] != offsets[-1]:
        raise UserError(f"{folder} was made from other tokens. Run `dvc repro` to remake it.")
    return HiddenStates(np.load(folder / f"{part}.npy", mmap_mode="r"), offsets)


def head_bytes(folder: Path) -> int:
    """Returns what the head takes as it is stored."""
    return (folder / _HEAD).stat().st_size


def read_head(folder: Path, device: torch.device, widened: bool = True) -> heads.Head:
    """Returns the head that turns them into logits."""
    return heads.load(folder / _HEAD, device, widened)
