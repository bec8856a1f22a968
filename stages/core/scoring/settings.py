"""The `selection`, `wwb`, `speed` and `lm_eval` sections of the parameters."""

from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
)

from stages.core.base.settings import MicrobatchSize, Name, OptionalName, Section, as_list

WWB_ENCODER = "sentence-transformers/all-mpnet-base-v2"


class Selection(Section):
    prompts: Name = "data/selection_prompts.txt"
    samples: PositiveInt = 64
    max_new_tokens: PositiveInt = 64
    batch_size: MicrobatchSize = 32
    similarity_model: Name = WWB_ENCODER


class Wwb(Section):
    prompts: Name = "data/eval_prompts.txt"
    samples: PositiveInt = 100
    max_new_tokens: PositiveInt = 48
    batch_size: MicrobatchSize = 50
    similarity_model: Name = WWB_ENCODER
    engine: Literal["builtin", "whowhatbench"] = "builtin"


class Speed(Section):
    enabled: bool = True
    prompt_tokens: PositiveInt = 128
    new_tokens: Annotated[int, Field(ge=2)] = 32
    runs: PositiveInt = 3


class LmEval(Section):
    tasks: Annotated[tuple[Name, ...], BeforeValidator(as_list)] = ()
    folder: OptionalName = None
    limit: PositiveInt | None = None
    num_fewshot: NonNegativeInt | None = None
    chat: bool = False
    batch_size: MicrobatchSize = 4
