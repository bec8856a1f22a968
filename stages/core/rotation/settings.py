"""The `rotate` section of the parameters."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from stages.core.base.settings import (
    CheckpointSeconds,
    GradientCheckpointing,
    MicrobatchSize,
    Section,
)

Bits = Annotated[int, Field(ge=2, le=16)]


class Rotate(Section):
    method: Literal["none", "hadamard", "learned"] = "none"
    weight_bits: Bits = 4
    activation_bits: Bits = 16
    kv_bits: Bits = 16
    steps: PositiveInt = 64
    lr: PositiveFloat = 1e-3
    batch_size: PositiveInt = 8
    microbatch_size: MicrobatchSize = 4
    gradient_checkpointing: GradientCheckpointing = False
    checkpoint_seconds: CheckpointSeconds = 300.0

    @model_validator(mode="after")
    def _something_is_rounded(self) -> Self:
        if (
            self.method == "learned"
            and self.weight_bits == self.activation_bits == self.kv_bits == 16
        ):
            raise ValueError(
                "with 16 bits throughout there is nothing to learn: lower rotate.weight_bits, "
                "activation_bits or kv_bits, or set rotate.method to hadamard"
            )
        return self
