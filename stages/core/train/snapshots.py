"""A folder of tensors that the ranks write together, and that any number of ranks can read.

It is torch.distributed.checkpoint with its safetensors storage, since its default one pickles.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from stages.core.model.ranks import Ranks
from stages.core.pipeline import artifacts

_FILE_BYTES = 2**26  # The writer builds each file in memory.


def write(folder: Path, tensors: dict[str, Tensor], ranks: Ranks) -> None:
    """Stores `tensors`, which are this rank's rows."""
    described = ranks.as_dtensors({key: t.detach().contiguous() for key, t in tensors.items()})
    ends = accumulate(tensor.numel() * tensor.element_size() for tensor in described.values())
    files = {key: 1 + end // _FILE_BYTES for key, end in zip(described, ends, strict=True)}
    writer = dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
    with _plain_faults():
        dcp.save(described, storage_writer=writer, no_dist=ranks.count == 1)
    if ranks.leads:
        artifacts.write_manifest(folder, tensors=list(tensors))
        artifacts.flush(folder / artifacts.MANIFEST)
        artifacts.flush(folder)


def read(folder: Path, ranks: Ranks) -> dict[str, Tensor]:
    """Returns this rank's rows, in host memory."""
    keys = artifacts.read_manifest(folder)["tensors"]
    reader = dcp.HuggingFaceStorageReader(str(folder))
    stored: dict[str, Any] = reader.read_metadata().state_dict_metadata
    tensors = {}
    for key in keys:
        whole = torch.empty(stored[key].size, dtype=stored[key].properties.dtype, device="meta")
        tensors[key] = torch.empty_like(ranks.rows(whole) if whole.ndim else whole, device="cpu")
    with _plain_faults():
        dcp.load(ranks.as_dtensors(tensors), storage_reader=reader, no_dist=ranks.count == 1)
    return tensors


@contextmanager
def _plain_faults() -> Iterator[None]:
    """The library hands every rank all ranks' exceptions, wrapped in one that is no `Exception`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of working in a single process
            yield
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
