"""The one scorer. It takes an export in its runtime, or any weights in torch."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from stages.core import paths
from stages.core.data import examples
from stages.core.data.examples import Example, Examples
from stages.core.data.served import Served
from stages.core.evaluation import answers, fidelity, layer_error, predictions, replies
from stages.core.evaluation.predictions import Benchmark, Metrics
from stages.core.formats.format import Export, Running
from stages.core.model import devices, generation, loading, original_model, streaming
from stages.core.model.batching import BatchSize
from stages.core.model.devices import Placement
from stages.core.model.streaming import Changes
from stages.core.pipeline import artifacts
from stages.core.pipeline.settings import Params
from stages.core.quant import activations
from stages.core.train import teacher_cache

# The sample on which layers are measured, and a runtime is held against torch.
_SAMPLE, _SAMPLE_SEQUENCES, _SAMPLE_TOKENS = "sample", 4, 256


@dataclass(frozen=True)
class InTorch:
    """The checkpoint, with any other weights."""

    served: Served
    where: Placement
    changes: Changes | None = None

    def predicting(self, parts: dict[str, Examples]) -> PreTrainedModel:
        """Returns the model, with room beside it for its passes over these sequences."""
        devices.free_memory()
        model = loading.load_mapped(self.served.checkpoint)
        replacements = self.changes(model) if self.changes else {}
        where = original_model.for_comparing(model.config, self.where)
        working = teacher_cache.working_bytes(model, where, parts.values())
        return streaming.place(model, replacements, where, working, paths.scratch())

    def generating(self) -> generation.LanguageModel:
        """Returns the model that answers."""
        devices.free_memory()
        checkpoint, settings = self.served.checkpoint, self.served.generation
        return original_model.load(
            checkpoint, self.where, settings, self.changes, scratch=paths.scratch()
        )


def store_states(folder: Path, model: PreTrainedModel, parts: dict[str, Examples]) -> None:
    """Stores the model's head, and its last hidden states on the parts."""
    teacher_cache.write(folder, model, parts, dtype=torch.float32)


def as_served(export: Export, device: torch.device) -> Changes:
    """Returns the export's weights, with their inputs rounded if its runtime does that."""
    entry = export.entry
    weights = partial(entry.reader.weights, export, device=device)
    if entry.activations is None:
        return weights
    return activations.after(partial(entry.activations.round_inputs, export), weights)


def of_float_model(
    folder: Path, on: Benchmark, changes: Changes | None, batch_size: BatchSize
) -> Metrics:
    """Stores what others will be scored against, and its replies. Returns its own scores."""
    model = InTorch(on.served, on.where, changes)
    store_states(folder, model.predicting(on.parts), on.parts)
    if on.requests:
        replies.record(folder, on, model.generating(), batch_size)
    return predictions.score(on, partial(on.of_stored, folder))[0]


def of_weights(scratch: Path, on: Benchmark, changes: Changes) -> Metrics:
    """Returns the scores of the predictions alone, for weights that are in no file."""
    with _states_in(scratch) as states:
        store_states(states, InTorch(on.served, on.where, changes).predicting(on.parts), on.parts)
        metrics, _ = predictions.score(on, partial(on.of_stored, states))
    return dict(predictions.beside(on, metrics)["metrics"])


def of_export(
    folder: Path, on: Benchmark, export: Export, p: Params, references: Path, source: Changes | None
) -> Metrics:
    """Writes the export's answers and details to `folder`. Returns what its manifest is to hold.

    `references` has the original's answers. With `source`, which gives the float weights that
    were rounded, it also measures each layer's error.
    """
    entry, sample = export.entry, _sample(on.parts["test"])
    in_torch = InTorch(on.served, on.where, as_served(export, on.where.device))
    in_runtime = is_scored_in_its_runtime(export)
    scores: Metrics = {}
    with _states_in(folder) as states:
        traces = source and layer_error.trace(
            replace(in_torch, changes=source).predicting(on.parts), sample
        )
        model = in_torch.predicting(on.parts)
        layers = {"layers": layer_error.errors(model, sample, traces)} if traces else {}
        store_states(states, model, {_SAMPLE: sample} | ({} if in_runtime else on.parts))
        del model, traces
        devices.free_memory()
        running = entry.runtime.load(export, p) if entry.runtime else None
        if running:
            sampled = replace(on, parts={_SAMPLE: sample})
            tested = sampled.compare(_predictions(running), {"torch": states}, _SAMPLE)
            scores["runtime_kl"] = float(tested.kl["torch"].mean())
        if running and in_runtime:
            predicting = _predictions(running)
            metrics, details = predictions.score(on, lambda _: predicting)
        else:
            running = None
            metrics, details = predictions.score(on, partial(on.of_stored, states))
    metrics |= scores | {"size_mb": entry.reader.size_bytes(export) / 1e6}
    if entry.activations:  # Older GPUs run the weights alone.
        alone = partial(entry.reader.weights, export, device=on.where.device)
        metrics["weights_only"] = of_weights(folder, on, alone)

    prompts: list[dict[str, Any]] = []
    if on.requests or p.wwb.samples:
        answering = running.model if running else in_torch.generating()
        if on.requests:
            replies.record(folder, on, answering, p.wwb.batch_size)
        if p.wwb.samples:
            means, prompts = answers.score(folder, on, references, answering, p.wwb)
            metrics |= means
        del answering
    artifacts.write_record(folder / paths.DETAILS, **details, prompts=prompts)
    copied = "the tuned float model" if on.source == "float" else "the original"
    print(
        f"{entry.name}: KL {metrics['kl']:.4f} from {'the teacher' if on.teacher else copied}, "
        f"and {metrics['worst_kl']:.4f} from {copied} on the worst kind of text"
    )
    return predictions.beside(on, metrics) | layers


def is_scored_in_its_runtime(export: Export) -> bool:
    """A runtime computes on the CPU, so a large model is scored in torch, on the fastest device."""
    config = loading.load_config(export.served.checkpoint)
    return "runtime" in export.entry.parts and original_model.is_small(config)


def _predictions(running: Running) -> fidelity.Predictions:
    return fidelity.of_chunks(lambda *given: (rows[0] for rows in running.logit_chunks(*given)))


def _sample(test: Examples) -> Examples:
    pieces = (
        test[number].tokens[:_SAMPLE_TOKENS] for number in range(len(test))[:_SAMPLE_SEQUENCES]
    )
    return examples.join(Example(tokens, tokens >= 0) for tokens in pieces)


@contextmanager
def _states_in(folder: Path) -> Iterator[Path]:
    """Yields a folder on the same disk as the outputs, and deletes it afterwards."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as name:
        yield Path(name)
