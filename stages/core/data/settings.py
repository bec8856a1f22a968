"""The `data` and `chat` sections of the parameters."""

import datetime
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    JsonValue,
    PositiveFloat,
    TypeAdapter,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from stages.core.pipeline.sections import (
    AutoBatchSize,
    AutoCount,
    AutoShare,
    Name,
    OptionalName,
    Section,
    Seed,
    Share,
    one_fault,
)

Format = Literal["auto", "text", "messages", "conversations", "question", "instruction", "prompt"]
Columns = Annotated[
    Name | Annotated[tuple[Name, ...], Field(min_length=1, max_length=3)],
    one_fault("use one column's name, or a list of [user, assistant] or [system, user, assistant]"),
]
Length = Annotated[
    Literal["auto"] | Annotated[int, Field(ge=8)], one_fault("use auto, or a number from 8 up")
]
_SHIPPED_PROMPTS = "data/train_prompts.txt"


class Need(NamedTuple):
    """The size of the training part: the sum of two amounts, or with neither, every row."""

    sequences: int = 0
    calibrations: int = 0  # times the tokens of a calibration
    calibration_samples: int | Literal["auto"] = "auto"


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
    """self (the model answers data.prompts) | file | folder | hub id | a list of these"""
    samples: AutoCount = "auto"
    """training sequences, at most; auto: all for sft, else what calibration and tuning need"""
    seqlen: Length = "auto"
    """tokens in a sequence, at most; auto: whole conversations, and windows that suit the model"""
    mix: AutoShare = "auto"
    """share of the calibration that is the built-in mix; 0 for data.source alone"""
    test: OptionalName = None
    """your own held-out file or folder; a folder's test split is found by itself"""
    validation_samples: AutoCount = "auto"
    """held-out sequences that choose the best epoch, at most; auto: 16 to 32, more short chats"""
    test_samples: AutoCount = "auto"
    """held-out sequences behind the reported scores, at most; auto: 32 to 64, more short chats"""
    split_seed: Seed = 0
    """chooses the held-out sequences; keep it fixed to compare runs"""
    config: OptionalName = None
    """hub data set: its configuration, if it has several"""
    split: Name = "train"
    """hub data set or folder: the split to train on"""
    format: Format = "auto"
    """auto | text | messages | conversations | question | instruction | prompt"""
    column: Columns = "text"
    """instead, your own column of text or messages, or two: [user, assistant]"""
    prompts: Name = _SHIPPED_PROMPTS
    """self: the prompts, one on each line"""
    prose_share: Share = 0.25
    """self: share of the training sequences that are free prose, not answers"""
    temperature: PositiveFloat = 0.8
    """self: sampling temperature"""
    batch_size: AutoBatchSize = "auto"
    """self: prompts answered at once; auto: as many as fit"""

    @field_validator("source", mode="wrap")
    @classmethod
    def _name_or_blend(cls, value: Any, check: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(value, list | tuple):
            entries = [{"source": entry} if isinstance(entry, str) else entry for entry in value]
            return _BLEND.validate_python(entries)
        if not value or not isinstance(value, str):
            raise ValueError("use self, a file, a folder, a hub id, or a list of these")
        return check(value)

    @property
    def is_shipped_self(self) -> bool:
        """Whether the user has brought no data: the model answers the shipped prompts."""
        is_self = all(entry.source == "self" for entry in self.sources())
        return is_self and self.prompts == _SHIPPED_PROMPTS

    def sources(self) -> list[Source]:
        entries = [Source(source=self.source)] if isinstance(self.source, str) else self.source
        shared = {key: getattr(self, key) for key in ("config", "split", "format", "column")}
        return [Source(**shared | entry.model_dump(exclude_unset=True)) for entry in entries]


def held_out(data: Data) -> dict[str, int]:
    """Returns the sequences of each held-out part, before `auto` has seen how long they are."""
    asked = {"test": (data.test_samples, 32), "validation": (data.validation_samples, 16)}
    return {part: usual if count == "auto" else count for part, (count, usual) in asked.items()}


def source_of_test(name: str, sources: list[Source]) -> Source:
    """Returns how to read `data.test`: as the first source that is read at all."""
    like = next((entry for entry in sources if entry.source != "self"), sources[0])
    return like.model_copy(update={"source": name, "split": "test"})


# What `apply_chat_template` takes for itself, or gives to the template.
_RESERVED = {
    *("conversation", "messages", "chat_template", "add_generation_prompt", "strftime_now"),
    *("continue_final_message", "tokenize", "padding", "truncation", "max_length"),
}


class Chat(Section):
    system: str | None = None
    """a system prompt for tuning, scoring and every export; null: that of all your chats"""
    options: Annotated[dict[str, JsonValue], BeforeValidator(lambda value: value or {})] = Field(
        default={}
    )
    """passed to the chat template, such as {enable_thinking: false}"""
    date: str = "2026-01-01"  # as text, since DVC refuses a parameter that YAML reads as a date
    """in quotes: the day that the template sees in a run; the export has the real one"""

    @field_validator("date")
    @classmethod
    def _is_a_day(cls, value: str) -> str:
        try:
            return datetime.date.fromisoformat(value).isoformat()
        except ValueError:
            raise ValueError("use a day in quotes, such as '2026-01-31'") from None

    @field_validator("options")
    @classmethod
    def _are_variables(cls, value: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for name in value:
            if not name.isidentifier() or name in _RESERVED or name.startswith("return_"):
                raise ValueError(f"{name} cannot be given to a chat template; remove it")
        return value
