"""The `gates` section of the parameters."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from stages.core.pipeline.sections import Section, Share, one_fault

Auto = Literal["auto"] | None
_Cosine = Annotated[float, Field(ge=-1, le=1)]


class Gates(Section):
    max_kl: Annotated[Auto | NonNegativeFloat, one_fault("use auto, null, or 0 or more")] = "auto"
    """auto: 0.10 at 4 bits; after sft, from the float model; with a teacher, the original's"""
    max_worst_kl: Annotated[Auto | NonNegativeFloat, one_fault("use auto, null, or 0 or more")] = (
        "auto"
    )
    """on the kind of text that fares worst; auto: 0.20 at 4 bits; from any tuned float model"""
    min_top1: Annotated[Auto | Share, one_fault("use auto, null, or a share from 0 to 1")] = "auto"
    """auto: 0.83 at 4 bits, unless there is another teacher; after sft, with the float model"""
    min_similarity: Annotated[Auto | _Cosine, one_fault("use auto, null, or from -1 to 1")] = "auto"
    """auto: 0.75 at 4 bits, if the model teaches itself"""
    max_runaway: Annotated[Auto | Share, one_fault("use auto, null, or a share from 0 to 1")] = (
        "auto"
    )
    """answers that loop or fail to stop, unlike the original's; auto: 0.20, if it teaches itself"""
    max_runtime_kl: Annotated[
        Auto | NonNegativeFloat, one_fault("use auto, null, or 0 or more")
    ] = "auto"
    """openvino: between the export in its runtime and its weights in torch; auto: 0.02"""
    max_size_mb: Annotated[Auto | PositiveFloat, one_fault("use auto, null, or above 0")] = "auto"
    """auto: compress.size_mb for the formats that it bounds, and the size in a name like gguf-95"""
    max_loss_increase: Annotated[Auto | float, one_fault("use auto, null, or a number")] = "auto"
    """held-out loss less the original's; auto: 0 after sft"""
    min_task_score: Annotated[Auto | Share, one_fault("use auto, null, or a share from 0 to 1")] = (
        "auto"
    )
    """after sft on conversations; auto: above guessing and the original, near the float model"""
    min_exact_match: Annotated[
        Auto | Share, one_fault("use auto, null, or a share from 0 to 1")
    ] = "auto"
    """the share of replies that are the expected one; auto leaves that to min_task_score"""
    min_gain_kept: Annotated[Auto | float, one_fault("use auto, null, or a number")] = "auto"
    """the share of tuning's gain in float that survives the rounding; auto: 0.5"""
    preset: Annotated[
        Auto | Literal["qat", "benchmark"], one_fault("use auto, qat or benchmark")
    ] = "auto"
    """auto | qat | benchmark: whose limits auto stands for, as long as the model teaches itself"""

    def is_number(self, gate: str) -> bool:
        """Whether the user has given that gate a limit."""
        return getattr(self, gate) not in ("auto", None)
