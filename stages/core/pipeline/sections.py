"""What every section of the parameters is built from, and the `runtime` section."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)


def one_fault(advice: str) -> WrapValidator:
    """One fault for the parameter, where pydantic would give one for each alternative."""

    def validate(value: object, check: ValidatorFunctionWrapHandler) -> object:
        try:
            return check(value)
        except ValidationError:
            raise ValueError(advice) from None

    return WrapValidator(validate)


def as_list(value: object) -> object:
    """A text stands for the list of its words, and nothing for an empty list."""
    return value.replace(",", " ").split() if isinstance(value, str) else value or ()


Name = Annotated[str, Field(min_length=1)]
OptionalName = Annotated[str | None, BeforeValidator(lambda value: value or None)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Share = Annotated[float, Field(ge=0, le=1)]
AutoShare = Annotated[Literal["auto"] | Share, one_fault("use auto, or a share from 0 to 1")]
AutoCount = Annotated[Literal["auto"] | PositiveInt, one_fault("use auto, or a number from 1 up")]

# Marks a parameter that only trades memory for time. It changes a result by float rounding at most,
# so it is in no stage's key, and a checkpoint outlives a change to it.
MEMORY_ONLY = object()
MicrobatchSize = Annotated[PositiveInt, MEMORY_ONLY]
AutoBatchSize = Annotated[AutoCount, MEMORY_ONLY]
GradientCheckpointing = Annotated[bool, MEMORY_ONLY]
AutoCheckpointing = Annotated[
    Literal["auto"] | bool, one_fault("use auto, true or false"), MEMORY_ONLY
]
CheckpointSeconds = Annotated[NonNegativeFloat, MEMORY_ONLY]
Processes = Annotated[AutoCount, MEMORY_ONLY]
Sharding = Annotated[Literal["ddp", "fsdp"], MEMORY_ONLY]


class Section(BaseModel):
    """A validated, immutable section of params.yaml."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    def result_values(self) -> dict[str, Any]:
        """Returns the JSON value of each parameter that can change a result, by its dotted name."""
        values: dict[str, Any] = {}
        for name, value in self.model_dump(mode="json").items():
            if isinstance(inner := getattr(self, name), Section):
                values |= {f"{name}.{key}": item for key, item in inner.result_values().items()}
            elif MEMORY_ONLY not in type(self).model_fields[name].metadata:
                values[name] = value
        return values


class Runtime(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto | cpu | cuda; auto takes a GPU if there is one"""
    dtype: Literal["auto", "bf16", "fp32"] = "auto"
    """auto | bf16 | fp32; auto is bf16 on a GPU that has it, else fp32"""
    trust_remote_code: bool = False
    """let the Python files in the model's own repository run"""
