"""Turns the corpus into examples: token sequences, and the positions that are scored."""

from collections.abc import Iterator

from stages.core.base import paths, pins
from stages.core.data import corpus, examples, tokenization
from stages.core.runner import checks, params, stage


def main() -> None:
    p = params.load()
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    tokenizer = tokenization.load_tokenizer(checkpoint)
    shares = corpus.shares(paths.CORPUS)

    def encoded(part: str, source: int) -> Iterator[examples.Example]:
        return tokenization.encode_rows(
            tokenizer, corpus.read(paths.CORPUS, part, source), p.data.seqlen
        )

    parts = {
        part: corpus.blend([(encoded(part, n), share[part]) for n, share in enumerate(shares)])
        for part in shares[0]
    }
    counts = examples.write(paths.TOKENS, parts)
    for part, count in counts.items():
        print(f"{part}: {count['examples']:,} sequences, {count['scored']:,} scored tokens")
    if p.finetune.objective == "distill":  # Now, since costly stages may come before `teacher`.
        positions = counts["train"]["scored"] + counts["validation"]["scored"]
        checks.require_room_for_teacher(pins.fetch(pins.read(paths.TEACHER_PIN)), positions)


if __name__ == "__main__":
    stage.run(main, "Lower data.seqlen.")
