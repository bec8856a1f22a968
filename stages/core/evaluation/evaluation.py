"""Scores one export against the float model, and against the teacher if that is another."""

import csv
import statistics
from functools import partial
from pathlib import Path
from typing import Any

from stages.core import paths
from stages.core.data import served, tokenization
from stages.core.evaluation import (
    answers,
    export_scores,
    intervals,
    replies,
    runaway,
    text_diff,
    wwb_package,
)
from stages.core.evaluation.settings import Wwb
from stages.core.formats.settings import Evaluate
from stages.core.model import generation
from stages.core.pipeline import artifacts, pins


def evaluate(folder: Path, export: Path, judging: Wwb, settings: Evaluate) -> None:
    """Writes to `folder` the scores of its predictions, and of its replies and answers."""
    export_scores.write(folder, export, settings, partial(_generated, folder, judging))


def _generated(folder: Path, judging: Wwb, model: Any) -> export_scores.Scores:
    metrics = replies.score(folder, model, judging.batch_size) if replies.are_asked() else {}
    prompts: list[dict[str, Any]] = []
    if judging.samples:
        of_answers, prompts = _answers(folder, model, served.tokenizer(), judging)
        metrics |= of_answers
    return metrics, {"prompts": prompts, **replies.rights(folder)}


def _answers(
    folder: Path, model: Any, tokenizer: Any, judging: Wwb
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Has the export answer the prompts. Returns the means of its scores, and each prompt's."""
    length = artifacts.read_manifest(paths.REFERENCES)["max_new_tokens"]
    encoder, file = pins.fetch(pins.read(paths.WWB_ENCODER_PIN)), paths.REFERENCES / answers.FILE
    references = answers.read(file)
    prompts = references.prompts
    if judging.engine == "whowhatbench":
        given, scored = wwb_package.score(
            model, served.exported_tokenizer(), prompts, length, file, encoder
        )
    else:
        from stages.core.evaluation import wwb  # sentence-transformers takes seconds to import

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
    means["runaway_ci95"] = intervals.of_share(means["runaway"], len(prompts))
    means["prompts"] = len(prompts)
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
