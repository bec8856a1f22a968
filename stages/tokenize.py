"""Turns the corpus into examples: token sequences, and the positions that are scored."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from stages.core import params, paths, running
from stages.core.base import artifacts, pins
from stages.core.data import corpus, examples, preview, tokenization, tokenizer_files
from stages.core.runner import checks

PARAMS = "data.seqlen chat finetune.objective"
_CHECKED_ROWS = 100


def main() -> None:
    p = params.load()
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    tokenizer = tokenization.load_tokenizer(checkpoint, p.chat)
    shares = corpus.shares(paths.CORPUS)
    remarks: Counter[str] = Counter()

    def encoded(part: str, source: int) -> Iterator[examples.Example]:
        rows = corpus.read(paths.CORPUS, part, source)
        return tokenization.encode_rows(
            tokenizer, rows, p.data.seqlen, lambda r: remarks.update([r])
        )

    parts = {
        part: corpus.blend([(encoded(part, n), share[part]) for n, share in enumerate(shares)])
        for part in shares[0]
    }
    first = list(islice(parts["train"], _CHECKED_ROWS))
    parts["train"] = chain(first, parts["train"])
    texts = (tokenizer.decode(one.tokens.tolist()) for one in first)
    tokenizer_files.require_as_its_json(checkpoint, tokenizer, texts)
    counts = examples.write(paths.TOKENS, parts)
    for part, count in counts.items():
        print(f"{part}: {count['examples']:,} sequences, {count['scored']:,} scored tokens")
    shown = preview.pieces(tokenizer, first[0])
    print(f"the first training sequence, with scored tokens in ⟦ ⟧:\n{preview.for_terminal(shown)}")
    for remark, times in remarks.items():
        print(f"note: in {times:,} conversations, {remark}")
    artifacts.write_manifest(paths.TOKENS, parts=counts, example=shown, remarks=remarks)
    if p.finetune.objective == "distill":  # Now, since costly stages may come before `teacher`.
        positions = counts["train"]["scored"] + counts["validation"]["scored"]
        checks.require_room_for_teacher(pins.fetch(pins.read(paths.TEACHER_PIN)), positions)


if __name__ == "__main__":
    running.run(main, "Lower data.seqlen.")
