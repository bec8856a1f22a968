"""Scores one export against the float model, and against the teacher if that is another."""

import csv
import statistics
from pathlib import Path
from typing import Any

from stages.core import paths
from stages.core.base import artifacts, pins
from stages.core.data import tokenization
from stages.core.data.settings import Chat
from stages.core.export import openvino_graph, openvino_runtime
from stages.core.export.settings import Evaluate
from stages.core.model import devices, generation, weight_files
from stages.core.scoring import (
    answers,
    intervals,
    predictions,
    text_diff,
    wwb,
    wwb_package,
)
from stages.core.scoring.settings import Wwb


def evaluate(
    folder: Path,
    export: Path,
    judging: Wwb,
    settings: Evaluate,
    where: devices.Placement,
    adapter: Path | None = None,
    chat: Chat | None = None,
) -> dict[str, Any]:
    """Writes the answers and their scores to `folder`. Returns its manifest.

    If the export was rounded from the tuned float model in `adapter`, that is scored too.
    """
    artifacts.read_manifest(export)
    artifacts.read_manifest(paths.REFERENCES)
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    encoder = pins.fetch(pins.read(paths.WWB_ENCODER_PIN))
    model = openvino_runtime.load(export, settings)
    predicted = predictions.score(model, where, adapter)

    tokenizer = tokenization.load_tokenizer(checkpoint, chat)
    references_file = paths.REFERENCES / answers.FILE
    references = answers.read(references_file)
    prompts, length = references.prompts, judging.max_new_tokens
    if judging.engine == "whowhatbench":
        given, scored = wwb_package.score(
            model, tokenizer, prompts, length, references_file, encoder
        )
    else:
        given = generation.answer(model, tokenizer, prompts, length, judging.batch_size)
        scored = wwb.score(encoder, tokenizer, references.answers, given)
    answers.write(folder / answers.FILE, answers.Answers(prompts, given))
    _write_scores(folder / "scores.csv", references, given, scored)
    rows = zip(prompts, references.answers, given, scored["similarity"], strict=True)
    artifacts.write_record(
        folder / paths.DETAILS,
        prompts=[_described(tokenizer, *row) for row in rows],
        kl=[round(value, 8) for value in predicted.kl_by_sequence],
        loss=[round(value, 8) for value in predicted.loss_by_sequence],
    )

    means = {key.lower().replace(" ", "_"): statistics.fmean(row) for key, row in scored.items()}
    metrics = {
        "similarity": means.pop("similarity"),
        "similarity_ci95": intervals.half_width(scored["similarity"]),
        **predicted.export,
        "size_mb": openvino_graph.size_bytes(export) / 1e6,
        **means,
    }
    checkpoint_bytes = sum(file.stat().st_size for file in weight_files.find(checkpoint))
    before = predicted.original | {"size_mb": checkpoint_bytes / 1e6}
    manifest = {"metrics": _rounded(metrics), "original": _rounded(before)}
    if predicted.tuned_float:
        manifest["float"] = _rounded(predicted.tuned_float)
    artifacts.write_manifest(folder, **manifest)
    print(f"{export}: " + ", ".join(f"{key} {value:.4g}" for key, value in metrics.items()))
    return manifest


def _described(
    tokenizer: Any, prompt: str, reference: str, answer: str, similarity: float
) -> dict[str, Any]:
    texts = {"prompt": prompt, "reference": reference, "answer": answer}
    parting = text_diff.first_differing_spans(tokenizer, reference, answer)
    return {**texts, "similarity": round(similarity, 6), "parting": parting}


def _write_scores(
    path: Path, references: answers.Answers, given: list[str], scored: wwb.Scores
) -> None:
    columns = [[round(value, 6) for value in column] for column in scored.values()]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["prompt", "reference", "answer", *scored])
        texts = [map(_as_text, one) for one in (references.prompts, references.answers, given)]
        writer.writerows(zip(*texts, *columns, strict=True))


def _as_text(cell: str) -> str:
    """Returns the cell with an apostrophe before it, if a spreadsheet would run it as a formula."""
    risky = cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    return "'" * risky + cell


def _rounded(values: dict[str, float]) -> dict[str, float]:
    return {key: round(value, 6) for key, value in values.items()}
