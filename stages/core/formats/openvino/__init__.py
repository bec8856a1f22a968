"""OpenVINO IR, for GenAI and OpenVINO Model Server."""

from stages.core import paths
from stages.core.formats.format import COMPRESS, Format, Part

ENTRIES = "openvino"


def parse(name: str) -> Format | None:
    """Returns the entry of that name, if it is this format's."""
    parts = {
        "limits": Part(f"{__name__}.limits", f"export.device {COMPRESS}"),
        "preparer": Part(f"{__name__}.tracing", "runtime"),
        "grids": Part(f"{__name__}.menu", COMPRESS),
        "writer": Part(f"{__name__}.writer", "export.max_token_mismatch"),
        "reader": Part(f"{__name__}.reader"),
        "runtime": Part(f"{__name__}.runtime", "evaluate"),
        "timer": Part(f"{__name__}.runtime", "speed"),
    }
    return (
        Format(name, "OpenVINO", paths.MODEL, "openvino_card.md", parts)
        if name == ENTRIES
        else None
    )
