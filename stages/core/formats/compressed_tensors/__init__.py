"""compressed-tensors checkpoints, for vLLM and Transformers."""

from stages.core import paths
from stages.core.formats.format import COMPRESS, Format, Part

ENTRIES = "compressed-tensors"


def parse(name: str) -> Format | None:
    """Returns the entry of that name, if it is this format's."""
    if name != ENTRIES:
        return None
    parts = {
        "limits": Part(f"{__name__}.menu", f"rotate.method {COMPRESS}"),
        "grids": Part(f"{__name__}.menu", COMPRESS),
        "preparer": Part(f"{__name__}.sizes"),
        "writer": Part(f"{__name__}.checkpoint", "rotate.method"),
        "reader": Part(f"{__name__}.checkpoint"),
    }
    folder = paths.COMPRESSED_TENSORS
    return Format(name, "Transformers or vLLM", folder, "export_card.md", parts, name)
