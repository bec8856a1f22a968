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
    epochs: NonNegativeInt = 1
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


class Wandb(Section):
    project: OptionalName = None
    entity: OptionalName = None
    offline: bool = False
