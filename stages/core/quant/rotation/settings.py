"""The `rotate` section of the parameters."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from stages.core.pipeline.sections import (
    AutoBatchSize,
    AutoCheckpointing,
    CheckpointSeconds,
    Section,
)

Bits = Annotated[int, Field(ge=2, le=16)]


class Rotate(Section):
    method: Literal["none", "hadamard", "learned"] = "none"
    """none | hadamard (random) | learned (SpinQuant); see docs/compression.md"""
    weight_bits: Bits = 4
    """simulated while learning; 16 leaves them unrounded"""
    activation_bits: Bits = 16
    """the same for the inputs of linear layers"""
    kv_bits: Bits = 16
    """the same for the KV cache"""
    steps: PositiveInt = 64
    """optimizer steps"""
    lr: PositiveFloat = 1e-3
    """peak learning rate, in radians"""
    batch_size: PositiveInt = 8
    """sequences per optimizer step, over all processes"""
    microbatch_size: AutoBatchSize = "auto"
    """sequences per forward pass; auto: as many as fit"""
    gradient_checkpointing: AutoCheckpointing = "auto"
    """recompute activations, to save memory; auto: if they do not fit"""
    checkpoint_seconds: CheckpointSeconds = 300.0
    """between checkpoints, besides one at each epoch; 0 for those alone"""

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
