"""The embedding recipe's parameters. Its params.yaml says what each one means."""

from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from stages.core.base.settings import (
    CheckpointSeconds,
    GradientCheckpointing,
    MicrobatchSize,
    Name,
    OptionalName,
    Processes,
    Runtime,
    Section,
    Seed,
    Sharding,
    Share,
)
from stages.core.train import settings as train
from stages.core.train.settings import Wandb

Names = Annotated[
    tuple[Name, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    Field(min_length=1),
]
_PLACES = {"text": ["<text>"], "image": ["<image>"], "composed": ["<image>", "<text>"]}


class Data(Section):
    source: Names = ("data/triplets.csv",)
    samples: PositiveInt | None = None
    seqlen: PositiveInt = 32
    validation_samples: Annotated[int, Field(ge=2)] = 16
    split_seed: Seed = 0
    config: OptionalName = None
    split: Name = "train"


class Prompts(Section):
    text: str = "<text>\nSummary above sentence in one word:"
    image: str = "<image>\nSummary above image in one word:"
    composed: str = (
        "<image> change this <subject> to <text>\nDescribe the modified <subject> in one word:"
    )
    chat: bool = True

    @field_validator(*_PLACES)
    @classmethod
    def _has_its_places(cls, value: str, about: ValidationInfo) -> str:
        wanted = _PLACES[str(about.field_name)]
        if any(value.count(place) != (place in wanted) for place in ("<text>", "<image>")):
            raise ValueError(f"it must hold {' and '.join(wanted)} once, and no other of the two")
        return value


class Lora(Section):
    base: Literal["nf4", "float"] = "nf4"
    rank: PositiveInt = 16
    alpha: PositiveFloat = 16.0
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    target_modules: Names = ("all-linear",)


class Finetune(Section):
    temperature: PositiveFloat = 0.05
    epochs: NonNegativeInt = 1
    batch_size: Annotated[int, Field(ge=2)] = 16
    microbatch_size: MicrobatchSize = 48
    warmup: Share = 0.1
    schedule: Literal["cosine", "linear", "constant"] = "linear"
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: NonNegativeFloat = 1.0
    gradient_checkpointing: GradientCheckpointing = False
    checkpoint_seconds: CheckpointSeconds = 300.0
    processes: Processes = "auto"
    sharding: Sharding = "ddp"

    def for_trainer(self) -> train.Finetune:
        shared = self.model_dump(exclude={"temperature"})
        return train.Finetune(**shared, objective="distill")  # `sft` would log a perplexity.


class Evaluate(Section):
    pairs: OptionalName = "data/pairs.csv"
    triplets: OptionalName = "data/test_triplets.csv"
    retrieval: OptionalName = "data/retrieval.jsonl"
    fashioniq_split: Name = "val"
    centre: bool = False
    every_steps: NonNegativeInt = 25
    interim_samples: NonNegativeInt = 32
    batch_size: MicrobatchSize = 32


class Export(Section):
    weights: Literal["int8", "int4"] = "int8"
    group_size: Annotated[int, Field(ge=16, multiple_of=2)] = 64


class Params(Section):
    model: Name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    lr: PositiveFloat = 4e-4
    seed: Seed = 0
    runtime: Runtime = Runtime()
    data: Data = Data()
    prompts: Prompts = Prompts()
    lora: Lora = Lora()
    finetune: Finetune = Finetune()
    evaluate: Evaluate = Evaluate()
    export: Export = Export()
    wandb: Wandb = Wandb()

    @model_validator(mode="after")
    def _can_be_sharded(self) -> Self:
        if self.finetune.sharding == "fsdp" and self.lora.base == "nf4":
            raise ValueError(
                "NF4 weights cannot be sharded: set finetune.sharding to ddp, or lora.base to float"
            )
        return self
