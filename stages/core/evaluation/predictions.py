"""Scores a model's next-token predictions, on the test data and on the built-in test text."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from stages.core import paths
from stages.core.data import examples, requests
from stages.core.data.examples import Examples
from stages.core.evaluation import fidelity, kinds
from stages.core.model import devices
from stages.core.pipeline import artifacts
from stages.core.train import teacher_cache

Metrics = dict[str, Any]


def parts() -> dict[str, Examples]:
    """Returns the two sets of sequences that are scored."""
    folders = {"test": paths.TOKENS, kinds.PART: paths.KINDS}
    return {part: examples.read(folder, part) for part, folder in folders.items()}


def stored(folder: Path, part: str) -> fidelity.Reference:
    """Returns the model whose head and last hidden states on that part are in `folder`."""
    states, head = (
        teacher_cache.read(folder, part, parts()[part]),
        teacher_cache.read_head(folder, devices.CPU.device),
    )
    return lambda batch, rows: head(states.of(batch)[rows])


def of_stored(folder: Path, part: str) -> fidelity.Predictions:
    """Returns the same as a model to be scored."""
    return fidelity.of_reference(stored(folder, part))


def score(
    model: Callable[[str], fidelity.Predictions], tuned_float: Path | None = None
) -> tuple[Metrics, dict[str, list[float]]]:
    """Returns the metrics of the model that predicts each part, and each test sequence's share.

    `kl` and `top1` are against the teacher. `tuned_float` holds what the model was rounded from.
    """
    test, texts = parts().values()
    folders = {"original": paths.ORIGINAL_EVALUATION, **_teacher()}
    against = list(folders)[-1]
    folders |= {"float": tuned_float} if tuned_float else {}
    found = fidelity.compare(
        model("test"), {n: stored(f, "test") for n, f in folders.items()}, test
    )
    metrics = _agreement(found, against) | likelihood(found.loss)
    metrics |= {f"kl_to_{n}": float(kl.mean()) for n, kl in found.kl.items() if n != against}
    original = {"original": stored(paths.ORIGINAL_EVALUATION, kinds.PART)}
    by_position = fidelity.compare(model(kinds.PART), original, texts).kl["original"]
    each = {"kl": found.kl[against], "loss": found.loss}
    shares = {name: fidelity.by_sequence(values, test) for name, values in each.items()}
    return metrics | kinds.metrics(paths.KINDS, by_position.tolist()), shares


def beside(metrics: Metrics, tuned_float: Path | None) -> Metrics:
    """Returns the model's `metrics` with the float models', and with what lies between them."""
    original = artifacts.read_manifest(paths.ORIGINAL_EVALUATION)["metrics"]
    if teacher := {name: stored(folder, "test") for name, folder in _teacher().items()}:
        own = of_stored(paths.ORIGINAL_EVALUATION, "test")
        original |= _agreement(fidelity.compare(own, teacher, parts()["test"]), "teacher")
    found = {"metrics": metrics, "original": original}
    if tuned_float:
        tuned = artifacts.read_manifest(tuned_float)
        found["float"], aim = tuned["metrics"], tuned["aim"]
        metrics["float_gain"] = original.get(aim, 0.0) - found["float"][aim]
        metrics["rounding_cost"] = metrics[aim] - found["float"][aim]
    task = requests.read(paths.TOKENS)[1]
    counts = {"test_sequences": len(parts()["test"])}
    return rounded(found) | counts | ({"replies": task} if task else {})


def likelihood(losses: Tensor) -> Metrics:
    """Returns the mean loss and its perplexity."""
    return {"loss": (loss := float(losses.nanmean())), "perplexity": math.exp(min(loss, 700))}


def rounded(values: Metrics) -> Metrics:
    """Returns the metrics with six decimals. Adding 0 turns -0.0 into 0.0."""
    return {k: rounded(v) if isinstance(v, dict) else round(v, 6) + 0 for k, v in values.items()}


def _agreement(found: fidelity.Fidelity, against: str) -> Metrics:
    return {"kl": float(found.kl[against].mean()), "top1": float(found.top1[against].mean())}


def _teacher() -> dict[str, Path]:
    is_another = artifacts.read_manifest(paths.TEACHER_TEST).get("enabled", True)
    return {"teacher": paths.TEACHER_TEST} if is_another else {}
