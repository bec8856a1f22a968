"""Runs the teacher on the ranks: a copy on each, or one that is spread over them all."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from transformers import PreTrainedModel

from stages.core.data.examples import Examples
from stages.core.model import devices, fsdp, loading, streaming, structure
from stages.core.model.ranks import Ranks
from stages.core.pipeline import artifacts, resuming
from stages.core.pipeline.resuming import RunInputs
from stages.core.train import teacher_cache
from stages.core.train.teacher_settings import Teacher


def run(
    checkpoint: Path,
    folders: dict[Path, dict[str, Examples]],
    settings: Teacher,
    where: devices.Placement,
    ranks: Ranks,
    inputs: RunInputs,
) -> None:
    """Writes the hidden states of each folder's parts, or a marker if it has none.

    The work is done in the working folder of `inputs`, from which a later call goes on.
    """
    ranks = replace(ranks, sharded=ranks.count > 1 and _spreads(checkpoint, settings, where, ranks))
    if ranks.count > 1:
        print(
            f"the teacher is {'spread over' if ranks.sharded else 'copied to'} {ranks.count} ranks"
        )

    def load(dtype: torch.dtype) -> PreTrainedModel:
        if not ranks.sharded:
            return streaming.for_many_passes(checkpoint, replace(where, dtype=dtype))
        fsdp.place(mapped := loading.load_mapped(checkpoint), replace(where, dtype=dtype), ranks)
        return mapped

    teacher = load(where.dtype)
    with resuming.working_folder(inputs) if ranks.leads else nullcontext(Path()) as own:
        work = ranks.broadcast(own)
        for folder, parts in folders.items():
            if "test" in parts and where.dtype != torch.float32:  # Scores are computed in fp32.
                del teacher
                devices.free_memory()
                ranks = replace(ranks, sharded=False)  # Streamed, it fits in any case.
                teacher = load(torch.float32)
            if parts:
                draft = work / folder.name
                teacher_cache.write(draft, teacher, parts, settings.batch_size, ranks, work)
                if ranks.leads:
                    artifacts.write_manifest(folder, **artifacts.link(draft, folder))
            elif ranks.leads:
                artifacts.clear(folder)
                artifacts.write_manifest(folder, enabled=False)


def _spreads(checkpoint: Path, settings: Teacher, where: devices.Placement, ranks: Ranks) -> bool:
    skeleton = loading.skeleton(loading.load_config(checkpoint))
    if structure.has_experts(skeleton):
        return False  # Each rank streams what does not fit.
    if settings.sharding != "auto" or where.device.type != "cuda":
        return settings.sharding == "fsdp"
    return ranks.any(too_big(skeleton.to(where.dtype), torch.cuda.mem_get_info()[0]))[0]


def too_big(teacher: PreTrainedModel, free_bytes: int) -> bool:
    """Whether the weights would leave too little of a GPU's free memory."""
    weights: int = sum(weight.nbytes for weight in teacher.parameters())
    return weights > streaming.GPU_RESIDENT_SHARE * free_bytes
