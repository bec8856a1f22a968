"""Scores a model's next-token predictions, on the test data and on the built-in test text."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from stages.core.data import examples, requests
from stages.core.data.examples import Examples
from stages.core.data.requests import Request
from stages.core.data.served import Served
from stages.core.evaluation import fidelity, kinds
from stages.core.model.devices import Placement
from stages.core.pipeline import artifacts, pins
from stages.core.train import teacher_cache

Metrics = dict[str, Any]


@dataclass(frozen=True)
class Benchmark:
    """What every model of a run is scored on, and against."""

    served: Served
    where: Placement
    parts: dict[str, Examples]  # the test data, and the built-in test text
    kinds: list[str]  # of each piece of that text
    requests: list[Request]
    encoder: pins.Pin  # of sentences
    # Each of these folders has a float model's head, and its last hidden states on the parts.
    original: Path
    teacher: Path | None = None
    tuned_float: Path | None = None

    @property
    def source(self) -> str:
        """The float model that an export is a copy of: one that has learnt, or the original."""
        has_learnt = self.tuned_float and artifacts.read_manifest(self.tuned_float)["learns"]
        return "float" if has_learnt else "original"

    def stored(self, folder: Path, part: str) -> fidelity.Reference:
        """Returns the model whose hidden states on that part are in `folder`."""
        return fidelity.of_states(
            teacher_cache.read(folder, part, self.parts[part]),
            teacher_cache.read_head(folder, self.where.device),
        )

    def of_stored(self, folder: Path, part: str) -> fidelity.Predictions:
        """Returns the same as a model to be scored."""
        return fidelity.of_reference(self.stored(folder, part))

    def compare(
        self, model: fidelity.Predictions, references: dict[str, Path], part: str = "test"
    ) -> fidelity.Fidelity:
        """Returns how well the model agrees with the stored ones on a part."""
        stored = {name: self.stored(folder, part) for name, folder in references.items()}
        return fidelity.compare(model, stored, self.parts[part], self.where.device)


def benchmark(
    served: Served,
    where: Placement,
    tokens: Path,
    texts: Path,
    encoder_pin: Path,
    original: Path,
    teacher: Path | None = None,
    tuned_float: Path | None = None,
) -> Benchmark:
    """Opens these artifacts. The last two may be only markers."""
    parts = {"test": examples.read(tokens, "test"), kinds.PART: examples.read(texts, kinds.PART)}
    teacher, tuned_float = (
        folder if folder and artifacts.read_manifest(folder).get("enabled", True) else None
        for folder in (teacher, tuned_float)
    )
    names, encoder = artifacts.read_manifest(texts)["kinds"], pins.read(encoder_pin)
    return Benchmark(
        served, where, parts, names, requests.read(tokens), encoder, original, teacher, tuned_float
    )


def score(
    on: Benchmark, model: Callable[[str], fidelity.Predictions]
) -> tuple[Metrics, dict[str, list[float]]]:
    """Returns the metrics of the model that predicts each part, and each test sequence's share.

    `kl` and `top1` are against another teacher if there is one. Otherwise they are against the
    `source`, as the KL on each kind of text always is.
    """
    against = "teacher" if on.teacher else on.source
    listed = {"original": on.original, "teacher": on.teacher, "float": on.tuned_float}
    folders = {name: folder for name, folder in listed.items() if folder}
    tested = on.compare(model("test"), folders)
    metrics = _agreement(tested, against) | likelihood(tested.loss)
    others = [name for name in folders if name != against or name == "float"]
    metrics |= {f"kl_to_{name}": float(tested.kl[name].mean()) for name in others}
    by_position = on.compare(model(kinds.PART), {"source": folders[on.source]}, kinds.PART).kl
    metrics |= kinds.metrics(on.kinds, on.parts[kinds.PART], by_position["source"].tolist())
    each = {"kl": tested.kl[against], "loss": tested.loss}
    return metrics, {
        n: fidelity.by_sequence(values, on.parts["test"]) for n, values in each.items()
    }


def beside(on: Benchmark, metrics: Metrics) -> Metrics:
    """Returns the model's `metrics` with the float models', and with what lies between them."""
    original = artifacts.read_manifest(on.original)["metrics"]
    if on.teacher:
        taught = on.compare(on.of_stored(on.original, "test"), {"teacher": on.teacher})
        original |= _agreement(taught, "teacher")
    scores = {"metrics": metrics, "original": original}
    if on.tuned_float:
        tuned = artifacts.read_manifest(on.tuned_float)
        scores["float"], aim = tuned["metrics"], tuned["aim"]
        metrics["float_gain"] = original.get(aim, 0.0) - scores["float"][aim]
        metrics["rounding_cost"] = metrics[aim] - scores["float"][aim]
    return rounded(scores) | {"test_sequences": len(on.parts["test"])}


def likelihood(losses: Tensor) -> Metrics:
    """Returns the mean loss and its perplexity."""
    return {"loss": (loss := float(losses.nanmean())), "perplexity": math.exp(min(loss, 700))}


def rounded(values: Metrics) -> Metrics:
    """Returns the metrics with six decimals. Adding 0 turns -0.0 into 0.0."""
    return {k: rounded(v) if isinstance(v, dict) else round(v, 6) + 0 for k, v in values.items()}


def _agreement(tested: fidelity.Fidelity, against: str) -> Metrics:
    return {"kl": float(tested.kl[against].mean()), "top1": float(tested.top1[against].mean())}
