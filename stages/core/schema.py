"""The type, range and default of every parameter. params.yaml says what each one means."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)


def _one_fault(advice: str) -> WrapValidator:
    """One fault for the parameter, where pydantic would give one for each alternative."""

    def validate(value: object, check: ValidatorFunctionWrapHandler) -> object:
        try:
            return check(value)
        except ValidationError:
            raise ValueError(advice) from None

    return WrapValidator(validate)


Name = Annotated[str, Field(min_length=1)]
OptionalName = Annotated[str | None, BeforeValidator(lambda value: value or None)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Share = Annotated[float, Field(ge=0, le=1)]
AutoShare = Annotated[Literal["auto"] | Share, _one_fault("use auto, or a share from 0 to 1")]
Processes = Annotated[Literal["auto"] | PositiveInt, _one_fault("use auto, or a number from 1 up")]
Bits = Annotated[int, Field(ge=2, le=16)]
Format = Literal["auto", "text", "messages", "conversations", "question", "instruction", "prompt"]
Columns = Annotated[
    Name | Annotated[tuple[Name, ...], Field(min_length=1, max_length=3)],
    _one_fault(
        "use one column's name, or a list of [user, assistant] or [system, user, assistant]"
    ),
]
WWB_ENCODER = "sentence-transformers/all-mpnet-base-v2"


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Runtime(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "bf16", "fp32"] = "auto"
    trust_remote_code: bool = False


class Source(Section):
    """One entry of a blend. What it does not set, it takes from the `data` section."""

    source: Annotated[Name, Field(validation_alias=AliasChoices("source", "path"))]
    weight: Annotated[float, Field(gt=0, le=1e12)] = 1.0
    config: OptionalName = None
    split: Name = "train"
    format: Format = "auto"
    column: Columns = "text"


_BLEND = TypeAdapter(Annotated[tuple[Source, ...], Field(min_length=1)])


class Data(Section):
    source: Name | tuple[Source, ...] = "self"
    samples: PositiveInt = 160
    seqlen: Annotated[int, Field(ge=8)] = 128
    validation_samples: PositiveInt = 16
    test_samples: PositiveInt = 32
    split_seed: Seed = 0
    config: OptionalName = None
    split: Name = "train"
    format: Format = "auto"
    column: Columns = "text"
    prompts: Name = "data/train_prompts.txt"
    prose_share: Share = 0.0  # A params.yaml without this key asks for answers alone.
    temperature: PositiveFloat = 0.8
    batch_size: PositiveInt = 64

    @field_validator("source", mode="wrap")
    @classmethod
    def _name_or_blend(cls, value: Any, check: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(value, list | tuple):
            entries = [{"source": one} if isinstance(one, str) else one for one in value]
            return _BLEND.validate_python(entries)
        if not value or not isinstance(value, str):
            raise ValueError("use self, a file, a folder, a hub id, or a list of these")
        return check(value)

    def sources(self) -> list[Source]:
        entries = [Source(source=self.source)] if isinstance(self.source, str) else self.source
        shared = {key: getattr(self, key) for key in ("config", "split", "format", "column")}
        return [Source(**shared | one.model_dump(exclude_unset=True)) for one in entries]


class Teacher(Section):
    model: OptionalName = None
    batch_size: PositiveInt = 8
    sharding: Literal["auto", "ddp", "fsdp"] = "auto"


class Rotate(Section):
    method: Literal["none", "hadamard", "learned"] = "none"
    weight_bits: Bits = 4
    activation_bits: Bits = 16
    kv_bits: Bits = 16
    steps: PositiveInt = 64
    lr: PositiveFloat = 1e-3
    batch_size: PositiveInt = 8
    microbatch_size: PositiveInt = 4
    gradient_checkpointing: bool = False
    checkpoint_seconds: NonNegativeFloat = 300.0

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


class Compress(Section):
    mode: Literal["int4_asym", "int4_sym", "none"] = "int4_asym"
    group_size: int = 64
    init: Literal["rtn", "awq", "gptq"] = "gptq"
    lora_rank: PositiveInt = 64
    calibration_samples: PositiveInt = 96

    @field_validator("group_size")
    @classmethod
    def _packs_into_bytes(cls, value: int) -> int:
        if value != -1 and (value < 8 or value % 2):
            raise ValueError("use an even number from 8 up, or -1 for one group per row")
        return value


class Finetune(Section):
    objective: Literal["distill", "sft"] = "distill"
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    ce_weight: Share = 0.0
    trainable: Literal["adapters", "full"] = "adapters"
    epochs: NonNegativeInt = 1
    batch_size: PositiveInt = 8
    microbatch_size: PositiveInt = 4
    frozen_share: AutoShare = "auto"
    scale_lr: NonNegativeFloat = 2e-4
    warmup: Share = 0.1
    schedule: Literal["cosine", "linear", "constant"] = "linear"
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: NonNegativeFloat = 1.0
    gradient_checkpointing: bool = False
    checkpoint_seconds: NonNegativeFloat = 300.0
    select_by: Literal["loss", "similarity"] = "loss"
    processes: Processes = "auto"
    sharding: Literal["ddp", "fsdp"] = "ddp"


class Selection(Section):
    prompts: Name = "data/selection_prompts.txt"
    samples: PositiveInt = 64
    max_new_tokens: PositiveInt = 64
    batch_size: PositiveInt = 32
    similarity_model: Name = WWB_ENCODER


class Wwb(Section):
    prompts: Name = "data/eval_prompts.txt"
    samples: PositiveInt = 100
    max_new_tokens: PositiveInt = 48
    batch_size: PositiveInt = 50
    similarity_model: Name = WWB_ENCODER
    engine: Literal["builtin", "whowhatbench"] = "builtin"


class Evaluate(Section):
    kv_cache_precision: Literal["f32", "f16", "u8", "u4"] = "f16"
    dynamic_quantization_group_size: NonNegativeInt = 0


class Speed(Section):
    enabled: bool = True
    prompt_tokens: PositiveInt = 128
    new_tokens: Annotated[int, Field(ge=2)] = 32
    runs: PositiveInt = 3


class LmEval(Section):
    tasks: tuple[Name, ...] = ()
    folder: OptionalName = None
    limit: PositiveInt | None = None
    num_fewshot: NonNegativeInt | None = None
    chat: bool = False
    batch_size: PositiveInt = 4

    @field_validator("tasks", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return value.replace(",", " ").split() if isinstance(value, str) else value or ()


class Wandb(Section):
    project: OptionalName = None
    entity: OptionalName = None
    offline: bool = False


class Params(Section):
    model: Name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    lr: NonNegativeFloat = 2e-4
    seed: Seed = 0
    runtime: Runtime = Runtime()
    data: Data = Data()
    teacher: Teacher = Teacher()
    rotate: Rotate = Rotate()
    compress: Compress = Compress()
    finetune: Finetune = Finetune()
    selection: Selection = Selection()
    wwb: Wwb = Wwb()
    evaluate: Evaluate = Evaluate()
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
