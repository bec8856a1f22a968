"""The `finetune` and `wandb` sections of the parameters."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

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
from stages.core.train.objective import BY_NAME, Name, Objective

AutoShare = Annotated[Literal["auto"] | Share, one_fault("use auto, or a share from 0 to 1")]


class Finetune(Section):
    objective: Name = "distill"
    """distill (KL divergence from the teacher) | sft (cross-entropy on the data)"""
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """distill: softens both distributions; the KL is multiplied by its square"""
    ce_weight: Share = 0.0
    """distill: the share of the loss that is cross-entropy on the data instead"""
    trainable: Literal["adapters", "full"] = "adapters"
    """adapters (LoRA, scales and norms) | full (every weight; try lr 1e-5)"""
    absorb: Literal["auto", "quantizer", "reround"] = "auto"
    """quantizer (learn through the rounding) | reround (learn in float, then GPTQ) | auto"""
    epochs: NonNegativeInt = 1
    """passes over the training data; 0 for compression alone"""
    skip_calibrated: bool = True
    """self-distillation after gptq: tune only on what calibration did not see"""
    batch_size: PositiveInt = 8
    """sequences per optimizer step, over all processes"""
    microbatch_size: MicrobatchSize = 4
    """sequences per forward pass; changes memory and speed, not the gradient"""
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
    gradient_checkpointing: GradientCheckpointing = False
    """recompute activations, to save memory"""
    checkpoint_seconds: CheckpointSeconds = 300.0
    """between checkpoints, besides one at each epoch; 0 for those alone"""
    select_by: Literal["loss", "similarity"] = "loss"
    """loss | similarity: what makes a validated state the best"""
    processes: Processes = "auto"
    """auto (one for each GPU) | N; `teacher` and `rotate` use as many"""
    sharding: Sharding = "ddp"
    """ddp (each process holds the whole model) | fsdp (each holds a part)"""

    @property
    def aim(self) -> Objective:
        """What the objective asks of the pipeline."""
        return BY_NAME[self.objective]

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
    """empty: nothing is logged"""
    entity: OptionalName = None
    """the team; empty for your default"""
    offline: bool = False
    """log to logs/wandb alone, for a later `wandb sync`"""
