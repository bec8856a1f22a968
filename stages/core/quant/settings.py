"""The `compress` section of the parameters."""

from typing import Annotated, Literal

from pydantic import (
    PositiveInt,
    field_validator,
)

from stages.core.base.settings import MEMORY_ONLY, Section


class Compress(Section):
    mode: Literal["int4_asym", "int4_sym", "none"] = "int4_asym"
    group_size: int = 64
    init: Literal["rtn", "awq", "gptq"] = "gptq"
    lora_rank: PositiveInt = 64
    calibration_samples: PositiveInt = 96
    device: Annotated[Literal["auto", "cpu"], MEMORY_ONLY] = "auto"

    @field_validator("group_size")
    @classmethod
    def _packs_into_bytes(cls, value: int) -> int:
        if value != -1 and (value < 8 or value % 2):
            raise ValueError("use an even number from 8 up, or -1 for one group per row")
        return value
