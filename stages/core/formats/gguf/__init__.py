"""GGUF files, for llama.cpp and Ollama."""

import re
from dataclasses import replace

from stages.core import paths
from stages.core.formats.format import COMPRESS, Format, Part

FILE = "model.gguf"
TYPES = (
    *("IQ2_XXS", "IQ2_XS", "IQ2_M", "IQ3_XXS", "IQ3_S", "IQ3_M"),
    *("Q2_K_S", "Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1"),
    *("Q4_K_S", "Q4_K_M", "Q5_0", "Q5_1", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0", "F16"),
)
ENTRIES = f"gguf, gguf-codes, gguf-MB such as gguf-95, gguf-TYPE with one of {' '.join(TYPES)}"
_SHORT_NAMES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


def parse(name: str) -> Format | None:
    """Returns the entry of that name, if it is one of this format's."""
    if name == "gguf-codes":
        return replace(_entry(name, COMPRESS), folder=paths.GGUF_CODES)
    if name == "gguf":
        return _on_its_own_grids(_entry(name, "compress.size_mb"), "Q4_K_M")
    family, _, kind = name.partition("-")
    if family != "gguf":
        return None
    entry = replace(_entry(name, ""), takes_budget=False)
    if (kind := _SHORT_NAMES.get(kind.upper(), kind.upper())) in TYPES:
        return _on_its_own_grids(entry, kind)
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", kind) and float(kind):
        entry = _on_its_own_grids(entry, f"{float(kind):.10g}")
        return replace(entry, variant=None, size_mb=float(kind))
    return None


def _entry(name: str, parameters: str) -> Format:
    budget = "compress.size_mb" * ("compress.size_mb" in parameters)
    changes = "rotate.method run.tunes_in_float finetune.trainable"  # to the model that is rounded
    parts = {
        "limits": Part(f"{__name__}.limits", f"{changes} {parameters}"),
        "preparer": Part(f"{__name__}.sizes", f"{changes} {budget}"),
        "grids": Part(f"{__name__}.menu", parameters),
        "writer": Part(f"{__name__}.writer"),
        "reader": Part(f"{__name__}.reader"),
    }
    return Format(name, "llama.cpp", paths.GGUF, "gguf_card.md", parts, "gguf")


def _on_its_own_grids(entry: Format, label: str) -> Format:
    return replace(entry, follows_compress=False, variant=label, renamed={FILE: f"{label}.gguf"})
