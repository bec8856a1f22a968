"""compressed-tensors checkpoints, for vLLM and Transformers."""

from dataclasses import replace

from stages.core import paths
from stages.core.formats.format import COMPRESS, Format, Part

ENTRIES = "compressed-tensors, nvfp4, nvfp4a16, fp8"
_MIXING = "compress.size_mb compress.keep_8bit"


def parse(name: str) -> Format | None:
    """Returns the entry of that name, if it is this format's."""
    if name == "compressed-tensors":
        return _INTEGERS
    return next((entry for entry in _MINIFLOATS if entry.name == name), None)


def _parts(menu: str, layout: str, parameters: str, activations: bool = False) -> dict[str, Part]:
    files = f"{__name__}.{layout}"
    return {
        "limits": Part(f"{__name__}.{menu}", f"rotate.method {parameters}"),
        "grids": Part(f"{__name__}.{menu}", parameters),
        "preparer": Part(f"{__name__}.sizes"),
        "writer": Part(files, "rotate.method"),
        "reader": Part(files),
        **({"activations": Part(files)} if activations else {}),
    }


_INTEGERS = Format(
    "compressed-tensors",
    "Transformers or vLLM",
    paths.COMPRESSED_TENSORS,
    "export_card.md",
    _parts("menu", "checkpoint", COMPRESS),
    package="compressed-tensors",
    sized_by_shapes=True,
    narrows_vectors=True,
)
_MODULES = "minifloat_menu", "minifloat_layout"
_IN_VLLM = replace(_INTEGERS, served_by="vLLM", follows_compress=False)
# Each `kl_factor` puts the gate between GPTQ's KL and plain rounding's, on validation text.
_MINIFLOATS = (
    replace(
        _IN_VLLM,
        name="nvfp4",
        folder=paths.NVFP4,
        parts=_parts(*_MODULES, f"compress.init {_MIXING}", activations=True),
        kl_factor=2.5,
        finer="allow more bytes in compress.size_mb, or list nvfp4a16 or fp8 in its place",
    ),
    replace(
        _IN_VLLM,
        name="nvfp4a16",
        folder=paths.NVFP4A16,
        parts=_parts(*_MODULES, f"compress.init {_MIXING}"),
        kl_factor=1.0,
        finer="allow more bytes in compress.size_mb, or list fp8 in its place",
    ),
    replace(
        _IN_VLLM,
        name="fp8",
        folder=paths.FP8,
        parts=_parts(*_MODULES, "compress.init", activations=True),
        takes_budget=False,
        kl_factor=0.19,
        finer="list compressed-tensors in its place, with compress.mode int8",
    ),
)
