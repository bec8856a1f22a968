"""Opens the compressed and the tuned artifact, whichever release wrote each."""

from pathlib import Path

from stages.core.base import artifacts
from stages.core.model import loading
from stages.core.quant import artifact
from stages.core.quant.artifact import QuantizedModel


def read(checkpoint: Path, compressed: Path, tuned: Path | None = None) -> QuantizedModel:
    """Returns the untuned model, or with `tuned` the tuned one.

    Format 1 holds quantizers and no codes, so it needs NNCF and the weights in `checkpoint`.
    """
    if tuned and artifacts.format_of(tuned) == artifact.FORMAT:
        whole = artifacts.read_manifest(tuned).get("whole")
        return (
            artifact.read(tuned) if whole else read(checkpoint, compressed) | artifact.read(tuned)
        )
    if not tuned and artifacts.format_of(compressed) == artifact.FORMAT:
        return artifact.read(compressed)

    from stages.core.quant import conversion  # NNCF takes seconds to import

    return conversion.absorbed(conversion.read(compressed, tuned), loading.load_mapped(checkpoint))
