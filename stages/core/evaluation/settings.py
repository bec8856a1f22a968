"""The `selection`, `wwb`, `task`, `speed` and `lm_eval` sections of the parameters."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from stages.core.pipeline.sections import (
    AutoBatchSize,
    AutoCount,
    MicrobatchSize,
    Name,
    OptionalName,
    Section,
    as_list,
    one_fault,
)

WWB_ENCODER = "sentence-transformers/all-mpnet-base-v2"


class Selection(Section):
    prompts: Name = "data/selection_prompts.txt"
    """must share no prompt with wwb.prompts"""
    samples: PositiveInt = 64
    """how many of them, from the top"""
    max_new_tokens: PositiveInt = 64
    """length of an answer, at most"""
    batch_size: AutoBatchSize = "auto"
    """prompts answered at once; auto: as many as fit"""
    similarity_model: Name = WWB_ENCODER
    """hub id or folder; embeds answers"""


class Wwb(Section):
    prompts: Name = "data/eval_prompts.txt"
    """text with one on each line, CSV, JSON Lines or YAML"""
    samples: NonNegativeInt = 48
    """how many of them, from the top; 0 leaves the answers out"""
    max_new_tokens: AutoCount = "auto"
    """length of an answer, at most; auto is 128 for a small model and 512 for a large one"""
    batch_size: AutoBatchSize = "auto"
    """prompts answered at once; auto: as many as fit"""
    similarity_model: Name = WWB_ENCODER
    """hub id or folder; embeds answers"""
    engine: Literal["builtin", "whowhatbench"] = "builtin"
    """builtin | whowhatbench (that package, if you have installed it)"""


class Task(Section):
    scorer: Annotated[
        str, Field(pattern=r"^(auto|.+\.py:\w+)$"), one_fault("use auto, or FILE.py:FUNCTION")
    ] = "auto"
    """auto suits labels, JSON, tool calls and free text; or FILE.py:FUNCTION of your own"""


class Speed(Section):
    enabled: bool = True
    """false skips the timing"""
    prompt_tokens: PositiveInt = 128
    """length of the prompt"""
    new_tokens: Annotated[int, Field(ge=2)] = 32
    """tokens generated in each run"""
    runs: PositiveInt = 3
    """timed runs, after one to warm up"""


class LmEval(Section):
    tasks: Annotated[tuple[Name, ...], BeforeValidator(as_list)] = ()
    """such as [arc_easy, hellaswag]; empty for none"""
    folder: OptionalName = None
    """your own task files and their data"""
    limit: PositiveInt | None = None
    """items of each task, at most; empty for all"""
    num_fewshot: NonNegativeInt | None = None
    """examples in each prompt; empty for the task's own number"""
    chat: bool = False
    """put the items in the model's chat template"""
    batch_size: MicrobatchSize = 4
    """items scored at once"""
