"""The `compress` section of the parameters."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, PositiveFloat, PositiveInt, field_validator, model_validator

from stages.core.pipeline.sections import MEMORY_ONLY, AutoCount, Name, Section, as_list


def _as_bits(value: object) -> object:
    return int(str(value)) if value in ("8", "4") else value


class Compress(Section):
    mode: Literal["int4_asym", "int4_sym", "int8", "none"] = "int4_asym"
    """int4_asym | int4_sym | int8 | none (the model stays in float)"""
    group_size: int = 64
    """weights that share a scale; -1 for a whole row"""
    size_mb: PositiveFloat | None = None
    """the most that the export's weights may take; a mix of precisions fills it"""
    embedding_bits: Annotated[Literal[8, 4, "auto"], BeforeValidator(_as_bits)] = 8
    """8 | 4 | auto (as size_mb prefers), for the embeddings and the head"""
    keep_8bit: Annotated[tuple[Name, ...], BeforeValidator(as_list)] = ()
    """glob patterns on the names of weights that get 8 bits, such as ['*.down_proj']"""
    fused_alike: bool = False
    """one scheme for layers that share an input; always so for compressed-tensors"""
    init: Literal["rtn", "awq", "gptq"] = "gptq"
    """gptq | awq (NNCF's AWQ with scale estimation) | rtn (plain rounding)"""
    lora_rank: PositiveInt = 64
    """rank of the adapters; narrower layers get their own width"""
    calibration_samples: AutoCount = "auto"
    """gptq, awq: windows to calibrate on; auto follows the model's width"""
    device: Annotated[Literal["auto", "cpu"], MEMORY_ONLY] = "auto"
    """auto (runtime.device) | cpu: round there, if one block is too much for the GPU"""

    @property
    def needs_sensitivity(self) -> bool:
        """Whether GPTQ or a budget will ask how much each weight matters."""
        return self.mode != "none" and (self.init == "gptq" or self.size_mb is not None)

    @property
    def is_plain(self) -> bool:
        """Whether it rounds with no regard to any text."""
        return self.mode != "none" and self.init == "rtn" and self.size_mb is None

    @model_validator(mode="after")
    def _can_be_mixed(self) -> Self:
        if self.size_mb is not None and self.mode in ("int8", "none"):
            raise ValueError(
                f"compress.size_mb mixes 4 and 8 bits, but compress.mode is {self.mode}: "
                "set that to int4_asym, or compress.size_mb to null"
            )
        mixes = self.size_mb is not None or self.keep_8bit or self.mode == "int8"
        if mixes and self.init == "awq" and self.mode != "none":
            raise ValueError(
                "AWQ gives every linear layer 4 bits, which compress.size_mb, compress.keep_8bit "
                "and compress.mode int8 do not: set compress.init to gptq"
            )
        return self

    @field_validator("group_size")
    @classmethod
    def _packs_into_bytes(cls, value: int) -> int:
        if value != -1 and (value < 8 or value % 2):
            raise ValueError("use an even number from 8 up, or -1 for one group per row")
        return value
