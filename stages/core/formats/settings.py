"""The `export` section of the parameters, which lists the formats, and the `evaluate` section."""

from typing import Literal

from pydantic import NonNegativeInt, field_validator

from stages.core.formats import compressed_tensors, gguf, openvino
from stages.core.formats.format import Format
from stages.core.pipeline.sections import Section, Share

_PARSERS = openvino.parse, compressed_tensors.parse, gguf.parse
_ENTRIES = openvino.ENTRIES, compressed_tensors.ENTRIES, gguf.ENTRIES
UPGRADE = "If the file is from an earlier version, run `quantmill upgrade`"


def parse(name: str) -> Format:
    """Returns the entry of that name, or raises `ValueError` with those that there are."""
    for parser in _PARSERS:
        if entry := parser(name):
            return entry
    raise ValueError(f"{name} is no format. Use {', '.join(_ENTRIES)}")


class Export(Section):
    formats: tuple[str, ...] = ("openvino",)
    """each is rounded, tuned and judged: openvino | gguf | compressed-tensors | nvfp4, and more"""
    device: Literal["cpu", "gpu", "npu"] = "cpu"
    """cpu | gpu | npu: where OpenVINO will run it; a scheme that the device lacks is refused"""
    max_token_mismatch: Share = 0.0
    """share of the validation texts that OpenVINO's tokenizer may split otherwise"""

    def entries(self) -> list[Format]:
        """Returns the entries of `formats`."""
        return list(map(parse, self.formats))

    @field_validator("formats", mode="before")
    @classmethod
    def _is_a_list(cls, value: object) -> object:
        if not value or not isinstance(value, list | tuple):
            raise ValueError(f"list the formats to write, such as [openvino] or [gguf]. {UPGRADE}")
        return value

    @field_validator("formats")
    @classmethod
    def _names_distinct_files(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        writers: dict[object, str] = {}
        for entry in map(parse, names):
            if (files := (entry.folder, *entry.renamed.values())) in writers:
                raise ValueError(f"{writers[files]} and {entry.name} are one file. Keep one")
            writers[files] = entry.name
        return names


class Evaluate(Section):
    kv_cache_precision: Literal["f32", "f16", "u8", "u4"] = "u8"
    """f32 | f16 | u8 | u4: OpenVINO's KV cache while scoring; u8 is GenAI's default"""
    dynamic_quantization_group_size: NonNegativeInt = 32
    """OpenVINO's 8-bit activations; 32 is GenAI's default, and 0 is off"""
