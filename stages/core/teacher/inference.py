"""Runs the teacher on the ranks: a copy on each, or one that is spread over them all."""

from dataclasses import replace
from pathlib import Path

import torch
from transformers import PreTrainedModel

from stages.core.base import artifacts
from stages.core.data.examples import Examples
from stages.core.distributed import fsdp
from stages.core.distributed.ranks import Ranks
from stages.core.model import devices, loading
from stages.core.teacher import cache
from stages.core.teacher.settings import Teacher

_SHARE_FOR_WEIGHTS = 0.7  # of a GPU's free memory; activations and the fp32 head need the rest


def run(
    checkpoint: Path,
    folders: dict[Path, dict[str, Examples]],
    settings: Teacher,
    where: devices.Placement,
    ranks: Ranks,
) -> None:
    """A folder with no examples gets a marker."""
    teacher = loading.load(checkpoint, replace(where, device=devices.CPU.device))
    spread = settings.sharding == "fsdp"
    if settings.sharding == "auto" and where.device.type == "cuda":
        (spread,) = ranks.any(too_big(teacher, torch.cuda.mem_get_info()[0]))
    ranks = replace(ranks, sharded=spread and ranks.count > 1)
    if ranks.count > 1:
        print(f"the teacher is {'spread over' if spread else 'copied to'} {ranks.count} ranks")
    fsdp.place(teacher, where, ranks)
    for folder, parts in folders.items():
        if parts:
            cache.write(folder, teacher, parts, settings.batch_size, ranks)
        elif ranks.leads:
            artifacts.clear(folder)
            artifacts.write_manifest(folder, enabled=False)


def too_big(teacher: PreTrainedModel, free_bytes: int) -> bool:
    """Whether the weights would leave too little of a GPU's free memory."""
    weights: int = sum(weight.nbytes for weight in teacher.parameters())
    return weights > _SHARE_FOR_WEIGHTS * free_bytes
