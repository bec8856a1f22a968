"""Refuses a family or a scheme that a device or a format cannot hold, before any costly stage."""

from transformers import PreTrainedModel

from stages.core.errors import UserError
from stages.core.model import generation_config, loading, structure
from stages.core.model.generation_config import Settings
from stages.core.quant import schemes
from stages.core.quant.settings import Compress

_NPU_GROUP = 128


def require_for_npu(skeleton: PreTrainedModel, settings: Compress) -> None:
    """Returns if all linear layers get what OpenVINO's guide asks for on an NPU."""
    found = schemes.inventory_of(skeleton).values()
    divides = all(matrix.columns % _NPU_GROUP == 0 for matrix in found if matrix.role == "linear")
    fixes = {
        "compress.mode to int4_sym": settings.mode != "int4_sym",
        f"compress.group_size to {'128 or ' * divides}-1": settings.group_size != -1
        and not (divides and settings.group_size == _NPU_GROUP),
        "compress.size_mb to null": settings.size_mb is not None,
        "compress.keep_8bit to []": settings.keep_8bit,
        "compress.embedding_bits to 8": settings.embedding_bits == 4,
    }
    if needed := [fix for fix, found in fixes.items() if found]:
        raise UserError(
            "export.device is npu, which takes symmetric 4-bit layers throughout, in groups of 128 "
            f"or by rows. Set {' and '.join(needed)}, as `quantmill use npu` does."
        )


def require_for_compressed_tensors(skeleton: PreTrainedModel, settings: Compress) -> None:
    """Returns if Transformers can load the model's codes in that format."""
    without = "Take compressed-tensors out of export.formats."
    if settings.mode == "none":
        raise UserError(
            "compress.mode is none, so there are no codes: out/float_model is the checkpoint for "
            f"Transformers and vLLM. {without}"
        )
    traits = structure.unusual_traits(skeleton)
    traits += ["has transposed layers"] * loading.has_transposed_layers(skeleton.config)
    if traits:
        raise UserError(
            f"this {skeleton.config.model_type} model {traits[0]}, and compressed-tensors is "
            f"written only for dense text models. {without}"
        )


def require_held(name: str, generation: Settings, settings: Compress) -> None:
    """Refuses what neither llama.cpp nor vLLM takes from a model's files."""
    for key in filter(generation.get, ("stop_strings", "min_new_tokens")):
        raise UserError(
            f"the model is scored with {key} of {generation[key]!r}, which {name}'s servers would "
            f"ignore. Take {name} out of export.formats. Or remove that from the model's "
            f"{generation_config.FILE}, and make its template end replies with a special token."
        )
    if name != "gguf" and settings.init == "awq" and settings.mode != "none":
        raise UserError(
            f"AWQ can leave factors on a layer's inputs, for which {name} has no place. "
            "Set compress.init to gptq."
        )
