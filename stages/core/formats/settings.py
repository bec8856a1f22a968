"""The `export` section of the parameters, and `evaluate`: OpenVINO's settings for running one."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, NonNegativeInt

from stages.core.pipeline.sections import Section, Share, as_list


class Export(Section):
    device: Literal["cpu", "gpu", "npu"] = "cpu"
    """cpu | gpu | npu: where it will run; a scheme that the device lacks is refused"""
    formats: Annotated[
        tuple[Literal["gguf", "gguf-codes", "compressed-tensors"], ...], BeforeValidator(as_list)
    ] = ()
    """besides OpenVINO: gguf (llama.cpp), compressed-tensors (vLLM), gguf-codes (see the manual)"""
    max_token_mismatch: Share = 0.0
    """share of the validation texts that the export may tokenize otherwise"""

    @property
    def gguf(self) -> bool:
        return "gguf" in self.formats

    @property
    def gguf_codes(self) -> bool:
        return "gguf-codes" in self.formats

    @property
    def compressed_tensors(self) -> bool:
        return "compressed-tensors" in self.formats


class Evaluate(Section):
    kv_cache_precision: Literal["f32", "f16", "u8", "u4"] = "u8"
    """f32 | f16 | u8 | u4: OpenVINO's KV cache while scoring; u8 is GenAI's default"""
    dynamic_quantization_group_size: NonNegativeInt = 32
    """OpenVINO's 8-bit activations; 32 is GenAI's default, and 0 is off"""
