"""The `teacher` section of the parameters."""

from typing import Annotated, Literal

from stages.core.base.settings import MEMORY_ONLY, MicrobatchSize, OptionalName, Section


class Teacher(Section):
    model: OptionalName = None
    batch_size: MicrobatchSize = 8
    sharding: Annotated[Literal["auto", "ddp", "fsdp"], MEMORY_ONLY] = "auto"
