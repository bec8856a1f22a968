"""The `export` section of the parameters, and `evaluate`: OpenVINO's settings for running one."""

from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    NonNegativeInt,
)

from stages.core.base.settings import Section, Share, as_list


class Export(Section):
    device: Literal["cpu", "gpu", "npu"] = "cpu"
    formats: Annotated[
        tuple[Literal["gguf", "compressed-tensors"], ...], BeforeValidator(as_list)
    ] = ()
    max_token_mismatch: Share = 0.05


class Evaluate(Section):
    kv_cache_precision: Literal["f32", "f16", "u8", "u4"] = "f16"
    dynamic_quantization_group_size: NonNegativeInt = 0
