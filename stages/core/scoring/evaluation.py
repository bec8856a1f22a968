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
from stages.core.scoring import answers, intervals, predictions, runaway, text_diff, wwb_package
from stages.core.scoring.settings import Wwb


def evaluate(
    folder: Path,
    export: Path,
    judging: Wwb,
    settings: Evaluate,
    where: devices.Placement,
    chat: Chat,
    adapter: Path | None = None,
) -> None:
    """Writes the scores to `folder`, and the answers if there are any prompts.

    If the export was rounded from the tuned float model in `adapter`, that is scored too.
    """
    artifacts.read_manifest(export)
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    model = openvino_runtime.load(export, settings)
    predicted = predictions.score(model, where, adapter)
    metrics = predicted.export | predictions.by_kind(model)
    metrics["size_mb"] = openvino_graph.size_bytes(export) / 1e6
    prompts: list[dict[str, Any]] = []
    if judging.samples:
        tokenizer = tokenization.load_tokenizer(checkpoint, chat)
        of_answers, prompts = _answers(folder, model, tokenizer, judging)
        metrics |= of_answers
    artifacts.write_record(
        folder / paths.DETAILS,
        prompts=prompts,
        kl=[round(value, 8) for value in predicted.kl_by_sequence],
        loss=[round(value, 8) for value in predicted.loss_by_sequence],
    )
    checkpoint_bytes = sum(file.stat().st_size for file in weight_files.find(checkpoint))
    before = predicted.original | {"size_mb": checkpoint_bytes / 1e6}
    tuned_float = {"float": predicted.tuned_float} if predicted.tuned_float else {}
    manifest = {"metrics": metrics, "original": before, **tuned_float}
    artifacts.write_manifest(folder, **_rounded(manifest))
    print(f"{export}: KL {metrics['kl']:.4f}, and {metrics['worst_kl']:.4f} on the worst kind")


def _answers(
    folder: Path, model: Any, tokenizer: Any, judging: Wwb
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Has the export answer the prompts. Returns the means of its scores, and each prompt's."""
    length = artifacts.read_manifest(paths.REFERENCES)["max_new_tokens"]
    encoder, file = pins.fetch(pins.read(paths.WWB_ENCODER_PIN)), paths.REFERENCES / answers.FILE
    references = answers.read(file)
    prompts = references.prompts
    if judging.engine == "whowhatbench":
        given, scored = wwb_package.score(model, tokenizer, prompts, length, file, encoder)
    else:
        from stages.core.scoring import wwb  # sentence-transformers takes seconds to import

        given = generation.answer(model, tokenizer, prompts, length, judging.batch_size)
        scored = wwb.score(encoder, tokenizer, references.answers, given)
    answers.write(folder / answers.FILE, answers.Answers(prompts, given))
    _write_scores(folder / "scores.csv", references, given, scored)

    means = {key.lower().replace(" ", "_"): statistics.fmean(row) for key, row in scored.items()}
    means["similarity_ci95"] = intervals.half_width(scored["similarity"])
    expected, found = (
        [tokenization.encode_text(tokenizer, text) for text in texts]
        for texts in (references.answers, given)
    )
    means["runaway"] = runaway.share(expected, found, length)
    rows = zip(prompts, references.answers, given, scored["similarity"], strict=True)
    return means, [_described(tokenizer, *row) for row in rows]


def _described(
    tokenizer: Any, prompt: str, reference: str, answer: str, similarity: float
) -> dict[str, Any]:
    texts = {"prompt": prompt, "reference": reference, "answer": answer}
    parting = text_diff.first_differing_spans(tokenizer, reference, answer)
    return {**texts, "similarity": round(similarity, 6), "parting": parting}


def _write_scores(
    path: Path, references: answers.Answers, given: list[str], scored: dict[str, list[float]]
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


def _rounded(values: dict[str, Any]) -> dict[str, Any]:
    # Adding 0 turns -0.0 into 0.0.
    return {k: _rounded(v) if isinstance(v, dict) else round(v, 6) + 0 for k, v in values.items()}
