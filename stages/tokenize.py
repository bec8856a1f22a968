"""Turns the corpus into examples: token sequences, and the positions that are scored."""

from collections.abc import Iterator

from stages.core import disk, encoding, examples, params, paths, pins, rows, running


def main() -> None:
    p = params.load()
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    tokenizer = encoding.load_tokenizer(checkpoint)
    shares = rows.shares(paths.CORPUS)

    def encoded(part: str, source: int) -> Iterator[examples.Example]:
        return encoding.encode_rows(tokenizer, rows.read(paths.CORPUS, part, source), p.data.seqlen)

    parts = {
        part: rows.blend([(encoded(part, n), share[part]) for n, share in enumerate(shares)])
        for part in shares[0]
    }
    counts = examples.write(paths.TOKENS, parts)
    for part, count in counts.items():
        print(f"{part}: {count['examples']:,} sequences, {count['scored']:,} scored tokens")
    if p.finetune.objective == "distill":  # Now, since costly stages may come before `teacher`.
        positions = counts["train"]["scored"] + counts["validation"]["scored"]
        disk.require_room_for_teacher(pins.fetch(pins.read(paths.TEACHER_PIN)), positions)


if __name__ == "__main__":
    running.run(main, "Lower data.seqlen.")
