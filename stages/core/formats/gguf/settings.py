"""The `gguf` section of the parameters."""

from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field, PositiveFloat

from stages.core.pipeline.sections import Section, as_list, one_fault

Name = Literal[
    "Q2_K_S", "Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1",
    "Q4_K_S", "Q4_K_M", "Q5_0", "Q5_1", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0", "F16",
]  # fmt: skip
Type = Name | float  # a number is a size in MB
_SHORT_NAMES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


def _tidied(value: object) -> object:
    listed = as_list([value] if isinstance(value, int | float) else value)
    if not isinstance(listed, list | tuple):
        return listed
    names = (str(entry).upper() for entry in listed)
    return list(dict.fromkeys(_SHORT_NAMES.get(name, name) for name in names))


class Gguf(Section):
    types: Annotated[
        tuple[Name | PositiveFloat, ...],
        Field(min_length=1),
        BeforeValidator(_tidied),
        one_fault(f"list sizes in MB, or some of {', '.join(get_args(Name))}"),
    ] = ("Q4_K_M",)
    """llama.cpp's names from Q2_K to Q8_0, F16, or sizes in MB; the gates cover the first"""


def label(kind: Type) -> str:
    """Returns the name of the type's file and of its scores."""
    return kind if isinstance(kind, str) else f"{kind:.10g}"
