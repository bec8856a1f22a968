"""Packs the corpus into examples: token sequences, and the positions that are scored."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from stages.core import params, paths, running
from stages.core.data import (
    corpus,
    examples,
    preview,
    requests,
    sequences,
    served,
    tokenization,
    tokenizer_files,
)
from stages.core.pipeline import artifacts, checks, pins

PARAMS = "finetune.aim"
_CHECKED_ROWS = 100


def main() -> None:
    p = params.load()
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    tokenizer = served.tokenizer()
    manifest = artifacts.read_manifest(paths.CORPUS)
    shares, window = manifest["shares"], manifest["window"]
    remarks: Counter[str] = Counter()

    def rows(part: str, source: int) -> Iterator[corpus.Row]:
        for row in corpus.read(paths.CORPUS, part, source):
            remarks.update(row.get("remarks", []))
            yield row

    def blended(part: str) -> Iterator[examples.Example]:
        start = tokenization.bos_prefix(tokenizer)
        own = (sequences.packed(rows(part, n), window, start) for n in range(len(shares)))
        return corpus.blend(list(zip(own, (share[part] for share in shares), strict=True)))

    parts = {part: blended(part) for part in shares[0]}
    first = list(islice(parts["train"], _CHECKED_ROWS))
    parts["train"] = chain(first, parts["train"])
    texts = (tokenizer.decode(example.tokens.tolist()) for example in first)
    tokenizer_files.require_as_its_json(checkpoint, tokenizer, texts)
    artifacts.clear(paths.TOKENS)
    counts = examples.write(paths.TOKENS, parts)
    if not p.finetune.aim.needs_teacher:  # The model learns the data's own replies.
        sources = list(enumerate(shares))
        test = (
            row
            for n, s in sources
            for row in islice(corpus.read(paths.CORPUS, "test", n), s["test"])
        )
        train = (row for n, _ in sources for row in corpus.read(paths.CORPUS, "train", n))
        requests.write(paths.TOKENS, tokenizer, test, train)
    for part, count in counts.items():
        print(f"{part}: {count['examples']:,} sequences, {count['scored']:,} scored tokens")
    shown = preview.pieces(tokenizer, first[0])
    print(f"the first training sequence, with scored tokens in ⟦ ⟧:\n{preview.for_terminal(shown)}")
    for remark, times in remarks.items():
        print(f"note: in {times:,} conversations, {remark}")
    artifacts.write_manifest(
        paths.TOKENS, parts=counts, window=window, example=shown, remarks=remarks
    )
    if p.finetune.aim.needs_teacher:  # Now, since costly stages may come before `teacher`.
        positions = counts["train"]["scored"] + counts["validation"]["scored"]
        checks.require_room_for_teacher(pins.fetch(pins.read(paths.TEACHER_PIN)), positions)


if __name__ == "__main__":
    running.run(main, "Lower data.seqlen.")
