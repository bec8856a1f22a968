"""All parameters of the language-model pipeline. params.yaml says what each one means."""

from typing import Self

from pydantic import (
    NonNegativeFloat,
    model_validator,
)

from stages.core.base.settings import Name, Runtime, Section, Seed
from stages.core.data.settings import Chat, Data
from stages.core.export.settings import Evaluate, Export
from stages.core.quant.settings import Compress
from stages.core.reporting.settings import Gates
from stages.core.rotation.settings import Rotate
from stages.core.scoring.settings import LmEval, Selection, Speed, Wwb
from stages.core.teacher.settings import Teacher
from stages.core.train.settings import Finetune, Wandb


class Params(Section):
    model: Name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    lr: NonNegativeFloat = 2e-4
    seed: Seed = 0
    runtime: Runtime = Runtime()
    data: Data = Data()
    chat: Chat = Chat()
    teacher: Teacher = Teacher()
    rotate: Rotate = Rotate()
    compress: Compress = Compress()
    finetune: Finetune = Finetune()
    selection: Selection = Selection()
    wwb: Wwb = Wwb()
    export: Export = Export()
    evaluate: Evaluate = Evaluate()
    gates: Gates = Gates()
    speed: Speed = Speed()
    lm_eval: LmEval = LmEval()
    wandb: Wandb = Wandb()

    @model_validator(mode="after")
    def _something_learns(self) -> Self:
        if self.finetune.epochs and not self.lr and self.compress.mode == "none":
            raise ValueError(
                "lr is 0 and compress.mode is none, so nothing would learn: "
                "raise lr, or set finetune.epochs to 0"
            )
        if self.finetune.epochs and not self.lr and not self.finetune.scale_lr:
            raise ValueError(
                "lr and finetune.scale_lr are both 0, so nothing would learn: "
                "raise one, or set finetune.epochs to 0"
            )
        return self
