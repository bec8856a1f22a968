"""Scores an export's next-token predictions on the test data, and those of the float models."""

import math
import tempfile
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from stages.core import paths
from stages.core.base import artifacts
from stages.core.data import examples
from stages.core.data.examples import Examples
from stages.core.export import openvino_runtime
from stages.core.model import devices, tuned_float
from stages.core.scoring import fidelity, kinds, original
from stages.core.teacher import cache


@dataclass(frozen=True)
class Scores:
    """Each model's metrics by their names. `kl` and `top1` are against the teacher."""

    export: dict[str, float]
    original: dict[str, float]
    tuned_float: dict[str, float]  # empty, unless the export was rounded from such a model
    kl_by_sequence: list[float]
    loss_by_sequence: list[float]


def score(model: Any, where: devices.Placement, adapter: Path | None = None) -> Scores:
    """Returns the scores of the OpenVINO `model`. `adapter` is the folder that `finetune` wrote."""
    test = examples.read(paths.TOKENS, "test")
    compare = partial(fidelity.compare, partial(openvino_runtime.logit_chunks, model))
    taught = artifacts.read_manifest(paths.TEACHER_TEST).get("enabled", True)
    teacher = _reference(paths.TEACHER_TEST, test) if taught else None
    notes = tuned_float.notes(adapter) if adapter else {}
    untuned = _reference(paths.ORIGINAL_EVALUATION, test)
    found = compare(untuned, test, teacher)
    agreement = found.with_teacher.get("model", found)
    export = {"kl": agreement.kl, **_likelihood(found.perplexity), "top1": agreement.top1}
    before, after = _likelihood(found.original_perplexity), {}
    if teacher:
        export["kl_to_original"] = found.kl
        before |= asdict(found.with_teacher["original"])
    if notes.get("rerounded"):
        with tempfile.TemporaryDirectory(dir=paths.TOKENS.parent, prefix=".") as own:
            original.write(Path(own), {"test": test}, where.device, adapter)
            beside = compare(_reference(Path(own), test), test, teacher or untuned)
        after = _likelihood(beside.original_perplexity) | asdict(beside.with_teacher["original"])
        aim = notes["aim"]
        export["kl_to_float"] = beside.kl
        export["float_gain"] = before.get(aim, 0.0) - after[aim]
        export["rounding_cost"] = export[aim] - after[aim]
    return Scores(export, before, after, found.kl_by_sequence, found.loss_by_sequence)


def by_kind(model: Any) -> dict[str, Any]:
    """Returns the OpenVINO `model`'s KL from the original on the built-in test text."""
    texts = examples.read(paths.KINDS, kinds.PART)
    reference = _reference(paths.ORIGINAL_EVALUATION, texts, kinds.PART)
    chunks = partial(openvino_runtime.logit_chunks, model)
    found = fidelity.compare(chunks, reference, texts)
    return kinds.metrics(paths.KINDS, found.kl_by_position)


def _likelihood(perplexity: float) -> dict[str, float]:
    return {"loss": math.log(perplexity), "perplexity": perplexity}


def _reference(folder: Path, texts: Examples, part: str = "test") -> fidelity.Teacher:
    stored, head = cache.read(folder, part, texts), cache.read_head(folder, devices.CPU.device)
    return lambda batch, rows: head(stored.of(batch)[rows])
