"""The `finetune` and `wandb` sections of the parameters."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from stages.core.pipeline.sections import (
    AutoShare,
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

MOST_CYCLES = 10


class Route(NamedTuple):
    """How a run tunes its model."""

    in_float: bool  # It learns unrounded, and that result is what `compress` takes.
    frozen_share: float  # the last share of the steps, in which the codes are frozen
    refines: bool = False  # It teaches itself, after GPTQ.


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
    epochs: Annotated[Literal["auto"] | NonNegativeInt, one_fault("use auto, or 0 or more")] = (
        "auto"
    )
    """passes over the data, or 0; auto: while the validation loss falls, for 10 cycles at most"""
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

    def route(self, init: str | None, adaptable: bool, other_teacher: bool) -> Route:
        """Returns the route for a model that `init` has rounded, or for None a float one.

        It is `adaptable` if any of its weights are coarse enough to get adapters.
        """
        if init is None:
            return Route(bool(self.epochs), 0.0)
        learns_anew, share = self.aim.learns_anew(other_teacher), self.frozen_share
        rerounds = learns_anew if self.absorb == "auto" else self.absorb == "reround"
        if rerounds and self.epochs and share != 1:
            return Route(True, 0.0 if share == "auto" else share)
        if not self.epochs or (self.trainable == "adapters" and not adaptable):
            share = 1.0  # Only the norms and biases can learn, if anything does.
        elif share == "auto" and init == "gptq" and self.trainable == "adapters":
            # A code that flips undoes what GPTQ did to make up for its error. Only something new
            # to learn is worth that.
            share = 0.5 if learns_anew else 1.0
        refines = init == "gptq" and not learns_anew
        return Route(False, 0.0 if share == "auto" else share, refines)


class Wandb(Section):
    project: OptionalName = None
    """empty: nothing is logged"""
    entity: OptionalName = None
    """the team; empty for your default"""
    offline: bool = False
    """log to logs/wandb alone, for a later `wandb sync`"""
