"""Splits the data into train, validation and test sets, and turns each into token sequences."""

import functools
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from stages.core import params, paths, running
from stages.core.data import (
    corpus,
    dataset,
    examples,
    requests,
    sequences,
    served,
    tokenization,
    tokenizer_files,
)
from stages.core.errors import UserError
from stages.core.model import generation, original_model
from stages.core.pipeline import artifacts, checks, gpus, pins
from stages.core.pipeline.settings import Params

PARAMS = (
    "seed runtime run.needs_teacher keeps_documents training_need data.source data.samples "
    "data.seqlen data.test data.validation_samples data.test_samples data.split_seed data.config "
    "data.split data.format data.column data.prompts data.prose_share data.temperature "
    "data.batch_size"
)
_CHECKED_ROWS = 100


def main() -> None:
    p, model = params.load(), served.read(paths.PREFLIGHT, paths.MODEL_PIN)
    files = (
        pins.read_all(paths.DATA_PIN),
        pins.read(paths.TEST_PIN),
        pins.read(paths.WWB_PROMPTS_PIN),
    )
    recipe = dataset.Recipe(p.data, p.training_need, p.keeps_documents, p.seed, *files)

    @functools.cache
    def writer() -> generation.LanguageModel:
        where = gpus.placement(p.runtime)
        return original_model.load(model.checkpoint, where, model.generation, sampled=True)

    dataset.write(paths.CORPUS, recipe, model, writer)
    writer.cache_clear()
    counts = _pack(model, learns_replies=not p.run.needs_teacher)
    if not (paths.TOKENS / paths.REQUESTS).exists():
        _require_no_task(params.load_all(Params))
    if p.run.needs_teacher:  # Now, since costly stages may come before `teacher`.
        positions = counts["train"]["scored"] + counts["validation"]["scored"]
        checks.require_room_for_teacher(pins.fetch(pins.read(paths.TEACHER_PIN)), positions)


def _require_no_task(p: Params) -> None:
    """These change no tokens, so they are in no key. If one is set later, `evaluate` fails it."""
    names = [f"gates.{n}" for n in ("min_task_score", "min_exact_match") if p.gates.is_number(n)]
    for name in names + ["task.scorer"] * (p.task.scorer != "auto"):
        raise UserError(
            f"{name} is set, but no held-out row is a conversation with a whole reply. Name the "
            "prompt's and the reply's columns in data.column, raise data.seqlen if it cuts the "
            f"replies, or set {name} to auto."
        )


def _pack(model: served.Served, learns_replies: bool) -> dict[str, dict[str, int]]:
    """Packs the corpus into sequences, each with its scored positions. Returns their counts."""
    tokenizer, manifest = model.tokenizer(), artifacts.read_manifest(paths.CORPUS)
    shares, window = manifest["shares"], manifest["window"]
    remarks: Counter[str] = Counter()

    def rows(part: str, source: int) -> Iterator[corpus.Row]:
        for row in corpus.read(paths.CORPUS, part, source):
            remarks.update(row.get("remarks", []))
            yield row

    def blended(part: str) -> Iterator[examples.Example]:
        start = tokenization.bos_prefix(tokenizer)
        packed = (sequences.packed(rows(part, n), window, start) for n in range(len(shares)))
        return corpus.blend(list(zip(packed, (share[part] for share in shares), strict=True)))

    parts = {part: blended(part) for part in shares[0]}
    first = list(islice(parts["train"], _CHECKED_ROWS))
    parts["train"] = chain(first, parts["train"])
    texts = (tokenizer.decode(example.tokens.tolist()) for example in first)
    tokenizer_files.require_as_its_json(model.checkpoint, tokenizer, texts)
    artifacts.clear(paths.TOKENS)
    counts = examples.write(paths.TOKENS, parts)
    if learns_replies:
        sources = list(enumerate(shares))
        test = (
            row
            for n, s in sources
            for row in islice(corpus.read(paths.CORPUS, "test", n), s["test"])
        )
        requests.write(paths.TOKENS, tokenizer, test)
    for part, count in counts.items():
        print(f"{part}: {count['examples']:,} sequences, {count['scored']:,} scored tokens")
    shown = sequences.preview(tokenizer, first[0])
    print(
        f"the first training sequence, with scored tokens in ⟦ ⟧:\n{sequences.for_terminal(shown)}"
    )
    for remark, times in remarks.items():
        print(f"note: in {times:,} conversations, {remark}")
    artifacts.write_manifest(
        paths.TOKENS, parts=counts, window=window, example=shown, remarks=remarks
    )
    return counts


if __name__ == "__main__":
    running.run(main, "Lower data.batch_size or data.seqlen.")
