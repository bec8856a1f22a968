"""Refuses a family, a template or a scheme that OpenVINO cannot run, before any costly stage."""

import json
from contextlib import suppress
from pathlib import Path

from transformers import PreTrainedModel

from stages.core.data.served import Served
from stages.core.errors import UserError
from stages.core.formats.format import Format
from stages.core.formats.openvino import families, genai_template
from stages.core.model import loading
from stages.core.pipeline.settings import Params
from stages.core.quant import schemes
from stages.core.quant.settings import Compress

_NPU_GROUP = 128


def require_family(entry: Format, checkpoint: Path) -> None:
    """Returns if the exporter takes this architecture, with the installed Transformers."""
    try:
        config = loading.load_config(checkpoint)
    except UserError:
        with suppress(OSError, ValueError, KeyError, TypeError):  # It may need another version.
            raw = json.loads((checkpoint / "config.json").read_bytes())
            families.require_right_version(raw["model_type"], "vision_config" in raw)
        raise
    try:
        if loading.is_causal(config):
            families.require_exportable(config.model_type, loading.is_multimodal(config))
    except UserError as refusal:
        raise UserError(f"{refusal} Or put another format in export.formats.") from refusal


def require(entry: Format, p: Params, skeleton: PreTrainedModel, served: Served) -> None:
    """Returns if GenAI prompts the model as Transformers does, and the device takes its scheme."""
    genai_template.to_export(served)
    schemes.assign(skeleton, p.compress)
    if p.export.device == "npu":
        require_for_npu(skeleton, p.compress)


def require_for_npu(skeleton: PreTrainedModel, settings: Compress) -> None:
    """Returns if all linear layers get what OpenVINO's guide asks for on an NPU."""
    matrices = schemes.inventory_of(skeleton).values()
    divides = all(
        matrix.columns % _NPU_GROUP == 0 for matrix in matrices if matrix.role == "linear"
    )
    fixes = {
        "compress.mode to int4_sym": settings.mode != "int4_sym",
        f"compress.group_size to {'128 or ' * divides}-1": settings.group_size != -1
        and not (divides and settings.group_size == _NPU_GROUP),
        "compress.size_mb to null": settings.size_mb is not None,
        "compress.keep_8bit to []": settings.keep_8bit,
        "compress.embedding_bits to 8": settings.embedding_bits == 4,
    }
    if needed := [fix for fix, is_needed in fixes.items() if is_needed]:
        raise UserError(
            "export.device is npu, which takes symmetric 4-bit layers throughout, in groups of 128 "
            f"or by rows. Set {' and '.join(needed)}, as `quantmill use npu` does."
        )
