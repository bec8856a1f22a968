"""The `evaluate` section of the parameters: OpenVINO's settings for running an export."""

from typing import Literal

from pydantic import (
    NonNegativeInt,
)

from stages.core.base.settings import Section


class Evaluate(Section):
    kv_cache_precision: Literal["f32", "f16", "u8", "u4"] = "f16"
    dynamic_quantization_group_size: NonNegativeInt = 0
