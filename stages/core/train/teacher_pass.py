"""Runs the teacher on the ranks: a copy on each, or one that is spread over them all."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from transformers import PreTrainedModel

from stages.core.data.examples import Examples
from stages.core.model import devices, fsdp, loading, original_model, streaming, structure
from stages.core.model.ranks import Ranks
from stages.core.pipeline import artifacts, resuming
from stages.core.pipeline.resuming import RunInputs
from stages.core.train import teacher_cache
from stages.core.train.settings import Teacher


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
        mapped, place = loading.load_mapped(checkpoint), replace(where, dtype=dtype)
        if ranks.sharded:
            fsdp.place(mapped, place, ranks)
            return mapped
        everything = [examples for parts in folders.values() for examples in parts.values()]
        return streaming.place(
            mapped, {}, place, teacher_cache.working_bytes(mapped, place, everything)
        )

    teacher = load(where.dtype)
    with resuming.working_folder(inputs) if ranks.leads else nullcontext(Path()) as leaders:
        work = ranks.broadcast(leaders)
        for folder, parts in folders.items():
            exact = original_model.for_comparing(teacher.config, where)
            if "test" in parts and where != exact:  # Scores are compared with these.
                del teacher
                devices.free_memory()
                ranks = replace(ranks, sharded=False)  # Streamed, it fits in any case.
                teacher = load(exact.dtype)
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
    return ranks.any(not streaming.fits(skeleton.requires_grad_(False), where))[0]
