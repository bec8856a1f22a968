"""The `teacher` section of the parameters."""

from typing import Annotated, Literal

from stages.core.pipeline.sections import MEMORY_ONLY, AutoBatchSize, OptionalName, Section


class Teacher(Section):
    model: OptionalName = None
    """hub id or folder of a model with the same vocabulary; empty: `model` teaches itself"""
    batch_size: AutoBatchSize = "auto"
    """sequences in one forward pass; auto: as many as fit"""
    sharding: Annotated[Literal["auto", "ddp", "fsdp"], MEMORY_ONLY] = "auto"
    """ddp (a copy in each process) | fsdp (one, spread) | auto (spread if too big)"""
