"""The `finetune` and `wandb` sections of the parameters."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
)

from stages.core.base.settings import (
    CheckpointSeconds,
    GradientCheckpointing,
    MicrobatchSize,
    OptionalName,
    Processes,
    Section,
    Sharding,
    Share,
    one_fault,
)

AutoShare = Annotated[Literal["auto"] | Share, one_fault("use auto, or a share from 0 to 1")]


class Finetune(Section):
    objective: Literal["distill", "sft"] = "distill"
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    ce_weight: Share = 0.0
    trainable: Literal["adapters", "full"] = "adapters"
    absorb: Literal["auto", "quantizer", "reround"] = "auto"
    epochs: NonNegativeInt = 1
    skip_calibrated: bool = False
    batch_size: PositiveInt = 8
    microbatch_size: MicrobatchSize = 4
    frozen_share: AutoShare = "auto"
    scale_lr: NonNegativeFloat = 2e-4
    warmup: Share = 0.1
    schedule: Literal["cosine", "linear", "constant"] = "linear"
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: NonNegativeFloat = 1.0
    gradient_checkpointing: GradientCheckpointing = False
    checkpoint_seconds: CheckpointSeconds = 300.0
    select_by: Literal["loss", "similarity"] = "loss"
    processes: Processes = "auto"
    sharding: Sharding = "ddp"

    def rerounds(self, learns_anew: bool) -> bool:
        """Whether a 4-bit model learns unrounded. It `learns_anew` unless it teaches itself."""
        wanted = learns_anew if self.absorb == "auto" else self.absorb == "reround"
        return wanted and bool(self.epochs) and self.frozen_share != 1

    def frozen(self, after_gptq: bool, learns_anew: bool, rerounds: bool) -> float:
        """Returns the last share of a 4-bit model's steps, in which its codes are frozen."""
        if self.frozen_share != "auto":
            return self.frozen_share
        if rerounds or not after_gptq or self.trainable == "full":
            return 0.0
        # A code that flips undoes what GPTQ did to make up for its error. Only something new to
        # learn is worth that.
        return 0.5 if learns_anew else 1.0


class Wandb(Section):
    project: OptionalName = None
    entity: OptionalName = None
    offline: bool = False
