"""Turns the corpus into examples: token sequences, and the positions that are scored."""

from itertools import islice

from stages.core import encoding, errors, examples, params, paths, pins, rows


def main() -> None:
    p = params.load()
    tokenizer = encoding.load_tokenizer(pins.fetch(pins.read(paths.MODEL_PIN)))
    parts = {}
    for part, samples in rows.samples(paths.CORPUS).items():
        encoded = encoding.encode_rows(tokenizer, rows.read(paths.CORPUS, part), p.data.seqlen)
        parts[part] = examples.join(islice(encoded, samples))
        print(f"{part}: {len(parts[part])} sequences, {parts[part].scored.sum():,} scored tokens")
    examples.write(paths.TOKENS, parts)


if __name__ == "__main__":
    errors.run(main)
