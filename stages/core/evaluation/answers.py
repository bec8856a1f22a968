"""The models' answers to prompts: in WhoWhatBench's CSV format, and scored against each other."""

import csv
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from stages.core.data import tokenization
from stages.core.data.readers import plain_text
from stages.core.data.served import Served
from stages.core.evaluation import grading, intervals, wwb_package
from stages.core.evaluation.predictions import Benchmark
from stages.core.evaluation.settings import Wwb
from stages.core.model import generation
from stages.core.model.batching import BatchSize
from stages.core.pipeline import artifacts, pins

FILE = "answers.wwb"  # A spreadsheet would open a .csv, and run an answer that begins with `=`.
Tokens = list[int]
_TAIL, _RUN = 64, 4  # A loop shows in an answer's last so many tokens, as few distinct runs.
_UNFINISHED = 0.9  # of the limit, since an answer's text may be tokenized into fewer tokens


@dataclass(frozen=True)
class Answers:
    """Prompts, and one answer to each."""

    prompts: list[str]
    answers: list[str]


def write(path: Path, table: Answers) -> None:
    """Stores the table as WhoWhatBench's ground truth."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["", "prompts", "answers", "language", "prompt_length_type"])
        for index, pair in enumerate(zip(table.prompts, table.answers, strict=True)):
            # A model can emit NUL, at which CSV readers stop.
            cells = [cell.replace("\0", "\ufffd") for cell in pair]
            writer.writerow([index, *cells, "en", "short"])


def read(path: Path) -> Answers:
    """Returns what `write` stored."""
    csv.field_size_limit(plain_text.MAX_ROW_CHARS)
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return Answers([row["prompts"] for row in rows], [row["answers"] for row in rows])


def record(
    folder: Path,
    served: Served,
    model: generation.LanguageModel,
    prompts: list[str],
    length: int,
    batch_size: BatchSize,
    engine: str = "builtin",
) -> None:
    """Stores the model's greedy answers of at most `length` tokens, as references for others."""
    if engine == "whowhatbench":
        given = wwb_package.answer(model, served.exported_tokenizer(), prompts, length)
    else:
        given = generation.answer(model, served.tokenizer(), prompts, length, batch_size)
    write(folder / FILE, Answers(prompts, given))
    artifacts.write_manifest(folder, enabled=True, max_new_tokens=length)


def score(
    folder: Path, on: Benchmark, recorded: Path, model: generation.LanguageModel, judging: Wwb
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Has the model answer the `recorded` prompts. Returns its mean scores, and each prompt's."""
    length, tokenizer = artifacts.read_manifest(recorded)["max_new_tokens"], on.served.tokenizer()
    encoder, references = pins.fetch(on.encoder), read(recorded / FILE)
    prompts = references.prompts
    if judging.engine == "whowhatbench":
        given, scored = wwb_package.score(
            model, on.served.exported_tokenizer(), prompts, length, recorded / FILE, encoder
        )
    else:
        from stages.core.evaluation import wwb  # sentence-transformers takes seconds to import

        given = generation.answer(model, tokenizer, prompts, length, judging.batch_size)
        scored = wwb.score(encoder, tokenizer, references.answers, given)
    write(folder / FILE, Answers(prompts, given))
    _write_scores(folder / "scores.csv", references, given, scored)

    means = {key.lower().replace(" ", "_"): statistics.fmean(row) for key, row in scored.items()}
    means["similarity_ci95"] = intervals.half_width(scored["similarity"])
    expected, written = (
        [tokenization.encode_text(tokenizer, text) for text in texts]
        for texts in (references.answers, given)
    )
    means["runaway"] = runaway_share(expected, written, length)
    means["runaway_ci95"] = intervals.of_share(means["runaway"], len(prompts))
    means["prompts"] = len(prompts)
    rows = zip(prompts, references.answers, given, scored["similarity"], strict=True)
    return means, [_described(tokenizer, *row) for row in rows]


def _described(
    tokenizer: Any, prompt: str, reference: str, answer: str, similarity: float
) -> dict[str, Any]:
    texts = {"prompt": prompt, "reference": reference, "answer": answer}
    parting = first_differing_spans(tokenizer, reference, answer)
    return {**texts, "similarity": round(similarity, 6), "parting": parting}


def _write_scores(
    path: Path, references: Answers, given: list[str], scored: dict[str, list[float]]
) -> None:
    columns = [[round(value, 6) for value in column] for column in scored.values()]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["prompt", "reference", "answer", *scored])
        texts = [
            map(grading.as_cell, column)
            for column in (references.prompts, references.answers, given)
        ]
        writer.writerows(zip(*texts, *columns, strict=True))


def first_differing_spans(
    tokenizer: PreTrainedTokenizerBase, *texts: str
) -> list[tuple[int, int] | None]:
    """Returns the span of the first token that differs in each of two texts; empty at its end."""
    if texts[0] == texts[1]:
        return [None, None]
    pieces = []
    for text in texts:
        spans = [(at, at + 1) for at in range(len(text))]  # for a tokenizer without offsets
        if getattr(tokenizer, "is_fast", False):
            encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
            spans = encoded["offset_mapping"]
        pieces.append([(text[:end], (start, end)) for start, end in spans])
        pieces[-1].append((f"{text}\0", (len(text), len(text))))
    return next(
        [ours[1], theirs[1]] for ours, theirs in zip(*pieces, strict=False) if ours[0] != theirs[0]
    )


def runaway_share(references: list[Tokens], answers: list[Tokens], limit: int) -> float:
    """Returns the share of such answers. Each had at most `limit` tokens to stop in.

    An original that stops only just within the limit proves nothing, so it must stop within half.
    """
    return fmean(
        (_loops(answer) and not _loops(reference))
        or (len(answer) >= _UNFINISHED * limit and len(reference) <= limit / 2)
        for reference, answer in zip(references, answers, strict=True)
    )


def _loops(tokens: Tokens) -> bool:
    """Whether it ends with something said three times or more."""
    tail = tokens[-_TAIL:]
    runs = [tuple(tail[start : start + _RUN]) for start in range(len(tail) - _RUN + 1)]
    return len(tail) == _TAIL and len(set(runs)) <= _TAIL // 3


def similarity_measure(
    folder: Path, encoder_pin: Path, served: Served, batch_size: BatchSize
) -> Callable[[PreTrainedModel], float] | None:
    """Returns a function that scores a model on the selection prompts, or None if that is off."""
    manifest = artifacts.read_manifest(folder)
    if not manifest["enabled"]:
        return None

    from stages.core.evaluation import wwb  # sentence-transformers takes seconds to import

    references = read(folder / FILE)
    tokenizer = served.tokenizer()
    encoder = wwb.load_encoder(pins.fetch(pins.read(encoder_pin)))

    def measure(model: PreTrainedModel) -> float:
        model.generation_config = GenerationConfig(**served.generation)
        length = manifest["max_new_tokens"]
        given = generation.answer(model, tokenizer, references.prompts, length, batch_size)
        return fmean(wwb.similarity(encoder, references.answers, given))

    return measure
