"""The embedding recipe's parameters."""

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

from stages.core.pipeline.sections import (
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
    one_fault,
)
from stages.core.train import settings as train
from stages.core.train.settings import Wandb

Names = Annotated[
    tuple[Name, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    Field(min_length=1),
]
_Limit = Annotated[Literal["auto"] | Share | None, one_fault("use auto, null, or from 0 to 1")]
_PLACES = {"text": ["<text>"], "image": ["<image>"], "composed": ["<image>", "<text>"]}
_CASES_OF_FLOORS = {
    "min_spearman": "pairs",
    "min_accuracy": "triplets",
    "min_recall_at_1": "retrieval",
    "min_recall_at_10": "retrieval",
}


class Data(Section):
    source: Names = ("data/triplets.csv",)
    """file | folder | hub id | a list of these; see docs/embedding.md"""
    samples: PositiveInt | None = None
    """training triplets, at most; empty for all"""
    seqlen: PositiveInt | None = None
    """tuning sees only so many tokens of a text; empty for all. Nothing else cuts a text"""
    validation_samples: Annotated[int, Field(ge=2)] = 16
    """held-out triplets that choose the best adapter"""
    split_seed: Seed = 0
    """chooses them; keep it fixed to compare runs"""
    config: OptionalName = None
    """hub data set: its configuration, if it has several"""
    split: Name = "train"
    """hub data set: the split to read"""


class Prompts(Section):
    text: str = "<text>\nSummary above sentence in one word:"
    """for a sentence"""
    image: str = "<image>\nSummary above image in one word:"
    """for an image"""
    composed: str = (
        "<image> change this <subject> to <text>\nDescribe the modified <subject> in one word:"
    )
    """for both; <subject> is "image", or FashionIQ's category"""
    chat: bool = True
    """send them as a user's turn, if the model has a chat template"""

    @field_validator(*_PLACES)
    @classmethod
    def _has_its_places(cls, value: str, about: ValidationInfo) -> str:
        wanted = _PLACES[str(about.field_name)]
        if any(value.count(place) != (place in wanted) for place in ("<text>", "<image>")):
            raise ValueError(f"it must hold {' and '.join(wanted)} once, and no other of the two")
        return value


class Lora(Section):
    base: Literal["nf4", "float"] = "nf4"
    """nf4 (4 bits, with double quantization) | float"""
    rank: PositiveInt = 16
    """of the adapters"""
    alpha: PositiveFloat = 16.0
    """an adapter counts alpha / rank times"""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """on the adapters' inputs"""
    target_modules: Names = ("all-linear",)
    """of the language model, or a list such as [q_proj, v_proj]"""


class Finetune(Section):
    temperature: PositiveFloat = 0.05
    """cosines are divided by it"""
    epochs: NonNegativeInt = 1
    """passes over the triplets; 0 exports the untuned model"""
    batch_size: Annotated[int, Field(ge=2)] = 16
    """triplets per optimizer step, over all processes; all are each other's negatives"""
    microbatch_size: MicrobatchSize = 48
    """sentences per forward pass; changes memory and speed, not the loss"""
    warmup: Share = 0.1
    """share of the steps over which the rate rises"""
    schedule: Literal["cosine", "linear", "constant"] = "linear"
    """linear | cosine | constant: how it falls afterwards"""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decay"""
    max_grad_norm: NonNegativeFloat = 1.0
    """gradients are clipped to this norm; 0 for no clipping"""
    gradient_checkpointing: GradientCheckpointing = False
    """recompute activations, to save memory"""
    checkpoint_seconds: CheckpointSeconds = 300.0
    """between checkpoints, besides one at each validation; 0 for those alone"""
    processes: Processes = "auto"
    """auto (one for each GPU) | N"""
    sharding: Sharding = "ddp"
    """ddp (each process holds the whole model) | fsdp (a part; needs a float base)"""

    def for_trainer(self) -> train.Finetune:
        shared = self.model_dump(exclude={"temperature"})
        return train.Finetune(**shared)


class Evaluate(Section):
    pairs: OptionalName = "data/pairs.csv"
    """two sentences and a score in each row: gives spearman"""
    triplets: OptionalName = "data/test_triplets.csv"
    """gives accuracy"""
    retrieval: OptionalName = "data/retrieval.jsonl"
    """a manifest, or FashionIQ's folder: gives recall"""
    fashioniq_split: Name = "val"
    """which of its caption files"""
    centre: bool = False
    """in a search for images, take the mean off the queries and off the gallery"""
    every_steps: NonNegativeInt = 25
    """between validations, besides one at each epoch; 0 for those alone"""
    interim_samples: NonNegativeInt = 32
    """cases of each kind that a validation scores too; 0 for none"""
    batch_size: MicrobatchSize = 32
    """texts embedded at once"""


class Export(Section):
    weights: Literal["int8", "int4"] = "int8"
    """int8 | int4; the vision tower and the token embeddings stay in 8 bits"""
    group_size: Annotated[int, Field(ge=16, multiple_of=2)] = 64
    """int4: weights that share a scale"""


class Gates(Section):
    max_export_loss: _Limit = "auto"
    """the adapter's score less the export's; auto: 0.02, or more on few cases"""
    max_tuning_loss: _Limit = "auto"
    """the untuned model's score less the export's; auto: no more than noise"""
    min_spearman: _Limit = "auto"
    """of the export; auto: better than chance"""
    min_accuracy: _Limit = "auto"
    """of the export; auto: better than chance"""
    min_recall_at_1: _Limit = "auto"
    """of the export, in every search; auto: better than chance"""
    min_recall_at_10: _Limit = "auto"
    """of the export, in every search; auto: none"""


class Params(Section):
    model: Name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    """hub id or folder: a causal language model, LLaVA or SmolVLM"""
    lr: PositiveFloat = 4e-4
    """peak learning rate of the adapters"""
    seed: Seed = 0
    """for the adapters' start, the order of batches and dropout"""
    runtime: Runtime = Runtime()
    data: Data = Data()
    prompts: Prompts = Prompts()
    """each asks for one word; the hidden state that would give it is the embedding"""
    lora: Lora = Lora()
    finetune: Finetune = Finetune()
    evaluate: Evaluate = Evaluate()
    """each of the first three may be empty"""
    export: Export = Export()
    gates: Gates = Gates()
    """limits for the verdict; each is auto, a number, or null for none"""
    wandb: Wandb = Wandb()
    """Weights & Biases; needs the wandb extra"""

    @model_validator(mode="after")
    def _floors_have_cases(self) -> Self:
        for floor, cases in _CASES_OF_FLOORS.items():
            if getattr(self.gates, floor) not in ("auto", None) and not getattr(
                self.evaluate, cases
            ):
                raise ValueError(
                    f"gates.{floor} is set, but evaluate.{cases} is empty, so that score is never "
                    "measured: name cases there, or set the gate to auto"
                )
        return self

    @model_validator(mode="after")
    def _can_be_sharded(self) -> Self:
        if self.finetune.sharding == "fsdp" and self.lora.base == "nf4":
            raise ValueError(
                "NF4 weights cannot be sharded: set finetune.sharding to ddp, or lora.base to float"
            )
        return self
