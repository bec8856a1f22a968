"""The `teacher`, `finetune` and `wandb` sections of the parameters."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from stages.core.pipeline.sections import (
    MEMORY_ONLY,
    AutoBatchSize,
    AutoCheckpointing,
    AutoShare,
    CheckpointSeconds,
    OptionalName,
    Processes,
    Section,
    Sharding,
    Share,
    one_fault,
)

MOST_CYCLES = 10


class Teacher(Section):
    model: OptionalName = None
    """hub id or folder of a model with the same vocabulary; empty: `model` teaches itself"""
    batch_size: AutoBatchSize = "auto"
    """sequences in one forward pass; auto: as many as fit"""
    sharding: Annotated[Literal["auto", "ddp", "fsdp"], MEMORY_ONLY] = "auto"
    """ddp (a copy in each process) | fsdp (one, spread) | auto (spread if too big)"""


class Finetune(Section):
    objective: Literal["distill", "sft"] = "distill"
    """distill (KL divergence from the teacher) | sft (cross-entropy on the data)"""
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """distill: softens both distributions; the KL is multiplied by its square"""
    ce_weight: Share = 0.0
    """distill: the share of the loss that is cross-entropy on the data instead"""
    trainable: Literal["adapters", "full"] = "adapters"
    """adapters (LoRA, scales and norms) | full (every weight; try lr 1e-5)"""
    absorb: Literal["auto", "quantizer", "reround"] = "auto"
    """quantizer (learn through the rounding) | reround (learn in float, then GPTQ) | auto"""
    epochs: Annotated[Literal["auto"] | NonNegativeInt, one_fault("use auto, or 0 or more")] = (
        "auto"
    )
    """passes over the data, or 0; auto: while the validation loss falls, for 10 cycles at most"""
    skip_calibrated: Annotated[Literal["auto"] | bool, one_fault("use auto, true or false")] = (
        "auto"
    )
    """self-distillation after gptq: tune only on what calibration did not see; auto: from 4 bits"""
    batch_size: PositiveInt = 8
    """sequences per optimizer step, over all processes"""
    microbatch_size: AutoBatchSize = "auto"
    """sequences per forward pass; auto: as many as fit; the gradient is the same"""
    frozen_share: AutoShare = "auto"
    """last share of the steps, with the 4-bit codes frozen; auto: see docs/training.md"""
    scale_lr: NonNegativeFloat = 2e-4
    """peak learning rate of the scales, as a share of their size"""
    warmup: Share = 0.1
    """share of the steps over which the rates rise"""
    schedule: Literal["cosine", "linear", "constant"] = "linear"
    """linear | cosine | constant: how the rates fall afterwards"""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decay, on adapters and matrices only"""
    max_grad_norm: NonNegativeFloat = 1.0
    """gradients are clipped to this norm; 0 for no clipping"""
    gradient_checkpointing: AutoCheckpointing = "auto"
    """recompute activations, to save memory; auto: if they do not fit"""
    checkpoint_seconds: CheckpointSeconds = 300.0
    """between checkpoints, besides one at each epoch; 0 for those alone"""
    select_by: Literal["loss", "similarity"] = "loss"
    """loss | similarity: what makes a validated state the best"""
    processes: Processes = "auto"
    """auto (one for each GPU) | N; `teacher` and `rotate` use as many"""
    sharding: Sharding = "ddp"
    """ddp (each process holds the whole model) | fsdp (each holds a part)"""


class Wandb(Section):
    project: OptionalName = None
    """empty: nothing is logged"""
    entity: OptionalName = None
    """the team; empty for your default"""
    offline: bool = False
    """log to logs/wandb alone, for a later `wandb sync`"""
